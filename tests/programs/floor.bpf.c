// The least that probes on a switch and on a wake-up can cost: they do nothing, or only read the clock.
static unsigned long (*const bpf_ktime_get_ns)(void) = (void *)5;

#define PROBE(hook, name, body) \
    __attribute__((section("tp_btf/" #hook), used)) int name##_##hook(void *arguments) { body; return 0; }

PROBE(sched_switch, empty, )
PROBE(sched_waking, empty, )
PROBE(sched_switch, clock, bpf_ktime_get_ns())
PROBE(sched_waking, clock, bpf_ktime_get_ns())

__attribute__((section("license"), used)) char LICENSE[] = "Dual MIT/GPL";
