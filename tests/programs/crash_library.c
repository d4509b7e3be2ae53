static int *volatile nowhere;

void fault_in_library(void) { *nowhere = 1; }
