// Recovers from a fault in a leaf function, again and again for five seconds.
package main

import "time"

//go:noinline
func leaf(pointer *int) int { return *pointer }

//go:noinline
func middle() int {
	defer func() {
		for start := time.Now(); time.Since(start) < time.Millisecond; {
		}
		recover()
	}()
	return leaf(nil) + 1
}

func main() {
	for start := time.Now(); time.Since(start) < 5*time.Second; {
		middle()
	}
}
