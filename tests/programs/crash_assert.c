// Fails its second assertion.
#include <assert.h>

volatile int lives;

int main(void)
{
	assert(lives < 3);
	assert(lives == 77);
}
