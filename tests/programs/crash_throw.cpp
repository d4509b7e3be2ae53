// Dies of an exception that nothing catches, while another thread sleeps.
#include <stdexcept>
#include <thread>
#include <unistd.h>

namespace level {

__attribute__((noinline)) void load(int number) {
    if (number > 0) throw std::runtime_error("no such level");
}

}  // namespace level

int main(int argc, char **) {
    std::thread(pause).detach();
    level::load(argc);
    return 0;
}
