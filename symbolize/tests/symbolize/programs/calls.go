// Functions with each form of the stack check, and without one.
package main

type Server struct{ count int }
type OtherServer struct{ count int }

//go:noinline
func (s *Server) handle() { s.count = small(s.count) }

//go:noinline
func (s *OtherServer) handle() { s.count = cold(s.count) }

//go:noinline
func small(n int) int { return medium(n) + 1 }

//go:noinline
func medium(n int) int {
	var words [40]int
	words[n] = 1
	return large(words[3]) + 1
}

//go:noinline
func large(n int) int {
	var words [40000]int
	words[n] = 1
	return cold(words[3]) + 1
}

// This leaf has a jump table, and a name that looks like a cold part of main.
//
//go:noinline
func cold(n int) int {
	switch n {
	case 0:
		return 4
	case 1:
		return 17
	case 2:
		return 9
	case 3:
		return 11
	case 4:
		return 5
	case 5:
		return 1
	case 6:
		return 77
	case 7:
		return 3
	case 8:
		return 8
	}
	return 0
}

func main() {
	new(Server).handle()
	new(OtherServer).handle()
}
