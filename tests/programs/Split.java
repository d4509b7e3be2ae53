// Spends three quarters of its CPU time in `heavy` and one quarter in `light`, by its own clock.
// With an argument, it waits for a line of input before and after that.
import java.lang.management.ManagementFactory;
import java.util.function.LongUnaryOperator;

public class Split {
    static long result;

    static long heavy(long sum) {
        for (int i = 0; i < 100000; i++) sum = (sum * 31 + i) % 1000003;
        return sum;
    }

    static long light(long sum) {
        for (int i = 0; i < 100000; i++) sum = (sum * 37 + i) % 1000033;
        return sum;
    }

    static void spend(LongUnaryOperator work, double seconds) {
        var clock = ManagementFactory.getThreadMXBean();
        double end = clock.getCurrentThreadCpuTime() + seconds * 1e9;
        while (clock.getCurrentThreadCpuTime() < end) result = work.applyAsLong(result);
    }

    static void pause(String[] arguments, String text) throws Exception {
        if (arguments.length == 0) return;
        System.out.println(text);
        System.in.read();
    }

    public static void main(String[] arguments) throws Exception {
        pause(arguments, "ready");
        spend(Split::heavy, 0.75);
        spend(Split::light, 0.25);
        pause(arguments, "done");
    }
}
