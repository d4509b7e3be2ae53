// Spends three quarters of its CPU time in `heavy` and one quarter in `light`, by its own clock.
// Its arguments are a command that it runs afterwards.
using System;
using System.Diagnostics;
using System.Runtime.CompilerServices;

static class Split {
    [MethodImpl(MethodImplOptions.NoInlining)]
    static long heavy(long sum) {
        for (int i = 0; i < 1000000; i++) sum = (sum * 31 + i) % 1000003;
        return sum;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static long light(long sum) {
        for (int i = 0; i < 1000000; i++) sum = (sum * 37 + i) % 1000033;
        return sum;
    }

    static void Spend(Func<long, long> work, double seconds) {
        static double Used() => Process.GetCurrentProcess().TotalProcessorTime.TotalSeconds;
        for (double end = Used() + seconds; Used() < end;) work(1);
    }

    static void Main(string[] command) {
        Spend(heavy, 0.75);
        Spend(light, 0.25);
        if (command.Length > 0) Process.Start(command[0], command[1..]).WaitForExit();
    }
}
