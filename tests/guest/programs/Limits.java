/** Prints the CPUs and the MiB of memory that Java sizes itself to. */
public class Limits {
    public static void main(String[] args) {
        var system = (com.sun.management.OperatingSystemMXBean)
            java.lang.management.ManagementFactory.getOperatingSystemMXBean();
        System.out.println(Runtime.getRuntime().availableProcessors());
        System.out.println(system.getTotalMemorySize() >> 20);
    }
}
