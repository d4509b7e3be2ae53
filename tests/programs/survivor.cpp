// Waits inside a zone for a line of input, and then makes 100 more zones.
#include <cstdio>
#include <tracy/Tracy.hpp>

int main() {
    {
        ZoneScopedN("waiting");
        getchar();
    }
    for (int index = 0; index < 100; index++) {
        ZoneScopedN("afterwards");
    }
}
