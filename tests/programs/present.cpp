// Presents frames through a real EGL, which it loads only after it has started. With a Tracy client,
// and an argument, it also marks each frame itself.
#include <dlfcn.h>
#include <stdio.h>

#include "pace.h"
#ifdef TRACY_ENABLE
#include <tracy/Tracy.hpp>
#else
#define FrameMark
#define ZoneScopedN(name)
#endif

#define EGL(name, result, ...) ((result(*)(__VA_ARGS__))dlsym(library, #name))

extern "C" __attribute__((noipa)) void draw() {
    ZoneScopedN("inside");
    usleep(1000);
}

int main(int count, char **) {
    enum { SURFACELESS = 0x31dd, SURFACE_TYPE = 0x3033, RENDERABLE_TYPE = 0x3040, NONE = 0x3038 };
    void *library = dlopen("libEGL.so.1", RTLD_NOW), *config;
    void *display = EGL(eglGetPlatformDisplay, void *, int, void *, void *)(SURFACELESS, nullptr, nullptr);
    int found = 0, wanted[] = {SURFACE_TYPE, 1, RENDERABLE_TYPE, 1, NONE};
    EGL(eglInitialize, int, void *, int *, int *)(display, nullptr, nullptr);
    EGL(eglChooseConfig, int, void *, int *, void **, int, int *)(display, wanted, &config, 1, &found);
    void *surface = EGL(eglCreatePbufferSurface, void *, void *, void *, int *)(display, config, nullptr);
    void *context = EGL(eglCreateContext, void *, void *, void *, void *, int *)(display, config, nullptr, nullptr);
    if (!found || !EGL(eglMakeCurrent, int, void *, void *, void *, void *)(display, surface, surface, context))
        return puts("no EGL"), 1;
    puts("ready"), fflush(stdout), getchar();
    for (int frame = 0; frame < 50; frame++) {
        {
            ZoneScopedN("outside");
            draw();
        }
        EGL(eglSwapBuffers, int, void *, void *)(display, surface);
        if (count > 1) FrameMark;
        pace();
    }
}
