// The linker drops this function, and its debug information then claims the first 16 KiB.
void unused(void) { __asm__(".fill 16384, 1, 0x90"); }

int main(void) { return 0; }
