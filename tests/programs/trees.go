// Allocates from several goroutines with growing stacks, so that the collector and the scheduler
// work too. The argument is the number of rounds.
package main

import (
	"os"
	"strconv"
	"sync"
)

type tree struct{ left, right *tree }

func grow(depth int) *tree {
	if depth == 0 {
		return &tree{}
	}
	return &tree{grow(depth - 1), grow(depth - 1)}
}

func main() {
	rounds, _ := strconv.Atoi(os.Args[1])
	for round := 0; round < rounds; round++ {
		var group sync.WaitGroup
		for worker := 0; worker < 8; worker++ {
			group.Add(1)
			go func() {
				grow(14)
				group.Done()
			}()
		}
		group.Wait()
	}
}
