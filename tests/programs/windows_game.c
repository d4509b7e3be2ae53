// A Windows program. It works for the given seconds, or parks its threads if there are none.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <windows.h>

#define KEEP __attribute__((noipa))
#define NO_TAIL_CALL() __asm__ volatile("")

static double seconds;

KEEP int compare(const void *a, const void *b) {
    for (int step = 0; step < 200; step++) __asm__ volatile("" : "+r"(step));
    return *(int *)a - *(int *)b;
}

KEEP void sort(int count) {
    int numbers[count];
    for (int index = 0; index < count; index++) numbers[index] = rand();
    qsort(numbers, count, sizeof(int), compare);
}

KEEP void play(void) {
    if (!seconds) {
        puts("ready");
        fflush(stdout);
        Sleep(INFINITE);
    }
    while (clock() < seconds * CLOCKS_PER_SEC) sort(3000);
}

KEEP DWORD WINAPI worker(void *unused) {
    play();
    return 0;
}

// The Unix side calls this back, in the middle of a system call.
KEEP LRESULT CALLBACK on_message(HWND window, UINT message, WPARAM w, LPARAM l) {
    if (message == WM_CREATE) play();
    return DefWindowProcA(window, message, w, l);
}

int main(int argc, char **argv) {
    seconds = argc > 1 ? atof(argv[1]) : 0;
    HANDLE thread = CreateThread(0, 0, worker, 0, 0, 0);
    RegisterClassA(&(WNDCLASSA){.lpfnWndProc = on_message, .lpszClassName = "game"});
    CreateWindowA("game", "", 0, 0, 0, 0, 0, HWND_MESSAGE, 0, 0, 0);
    return WaitForSingleObject(thread, INFINITE);
}
