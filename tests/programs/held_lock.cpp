// Marks 300 frames. In the viewer's frame 200, a loader thread holds the lock that drawing needs.
#include <mutex>
#include <pthread.h>
#include <semaphore.h>
#include <thread>
#include <tracy/Tracy.hpp>
#include <unistd.h>
#include "burn.h"

static std::mutex textures;
static sem_t load_now, loading;

KEEP void unpack_textures() { burn(0.5); }

KEEP void draw_scene() {
    ZoneScopedN("draw");
    std::lock_guard<std::mutex> guard(textures);
    burn(0.0002);
}

int main() {
    sem_init(&load_now, 0, 0);
    sem_init(&loading, 0, 0);
    std::thread loader([] {
        pthread_setname_np(pthread_self(), "loader");
        sem_wait(&load_now);
        std::lock_guard<std::mutex> guard(textures);
        ZoneScopedN("load \"<b>;\n\x1b[2J\xff");
        sem_post(&loading);
        unpack_textures();
    });
    FrameMark;
    for (int frame = 2; frame <= 301; frame++) {
        if (frame == 200) {
            sem_post(&load_now);
            sem_wait(&loading);
        }
        draw_scene();
        usleep(8000);
        FrameMark;
    }
    loader.join();
}
