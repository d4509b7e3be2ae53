// Calls functions on goroutines whose stacks grow and move, which block, and which panic.
package main

import (
	"fmt"
	"sync"
	"time"
)

type Server struct{}

//go:noinline
func grow(depth int) int {
	var room [4096]byte
	room[depth] = 1
	if depth == 0 {
		time.Sleep(30 * time.Millisecond)
		return 0
	}
	return grow(depth-1) + int(room[depth/2])
}

//go:noinline
func fail(round int) {
	if round%2 == 1 {
		panic(round)
	}
}

//go:noinline
func (server *Server) handle(round int) {
	defer func() { recover() }()
	grow(2)
	fail(round)
}

func main() {
	for round := 0; round < 10; round++ {
		var group sync.WaitGroup
		for index := 0; index < 4; index++ {
			group.Add(1)
			go func() {
				defer group.Done()
				new(Server).handle(round)
			}()
		}
		group.Wait()
		time.Sleep(30 * time.Millisecond)
	}
	fmt.Println("done")
}
