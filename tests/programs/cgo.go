// Calls C from Go and Go from that C, and keeps the runtime at work on its own stack.
package main

/*
extern void calledBack(void);
static volatile long sink;
__attribute__((noinline)) static void c_work(void) { for (int i = 0; i < 20000000; i++) sink += i; }
__attribute__((noinline)) static void c_caller(void) { calledBack(); sink++; }
*/
import "C"

import (
	"os"
	"strconv"
)

var kept []byte

//go:noinline
func callsC() { C.c_work() }

//go:noinline
func callsThroughC() { C.c_caller() }

//export calledBack
func calledBack() { callsC() }

//go:noinline
func allocates() {
	for i := 0; i < 20; i++ {
		kept = make([]byte, 1<<16)
	}
}

func main() {
	rounds, _ := strconv.Atoi(os.Args[1])
	for ; rounds > 0; rounds-- {
		callsC()
		callsThroughC()
		allocates()
	}
}
