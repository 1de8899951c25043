// Prints the CPUs and the MiB of memory that .NET sizes itself to.
System.Console.WriteLine(System.Environment.ProcessorCount);
System.Console.WriteLine(System.GC.GetGCMemoryInfo().TotalAvailableMemoryBytes >> 20);
