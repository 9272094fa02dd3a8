#include <stdio.h>

static char line[10000001];

int main(void) {
    size_t length = fread(line, 1, sizeof line, stdin);
    for (char *left = line, *right = line + length - 2; left < right; left++, right--) {
        char letter = *left;
        *left = *right;
        *right = letter;
    }
    fwrite(line, 1, length, stdout);
}
