// Prints the number of threads that Go runs at once.
package main

import "runtime"

func main() { println(runtime.GOMAXPROCS(0)) }
