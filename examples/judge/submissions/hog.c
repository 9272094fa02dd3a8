/* Takes 256 MiB and no more, because development mode may have nothing to stop it. */
static volatile char memory[256 << 20];

int main(void) {
    for (unsigned long at = 0; at < sizeof memory; at += 4096) {
        memory[at] = 1;
    }
}
