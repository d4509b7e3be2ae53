// Spends three quarters of its CPU time in `heavy` and one quarter in `light`, by its own clock.
function heavy(sum) {
  for (let i = 0; i < 200000; i++) sum = (sum * 31 + i) % 1000003;
  return sum;
}
function light(sum) {
  for (let i = 0; i < 200000; i++) sum = (sum * 37 + i) % 1000033;
  return sum;
}
// The compiler does not inline through a proxy.
for (const [work, seconds] of [[new Proxy(heavy, {}), 0.75], [new Proxy(light, {}), 0.25]]) {
  const start = process.cpuUsage();
  for (let used = 0; used < seconds * 1e6; work(1)) {
    const { user, system } = process.cpuUsage(start);
    used = user + system;
  }
}
