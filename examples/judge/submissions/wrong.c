#include <stdio.h>

int main(void) {
    puts("backwards");
}
