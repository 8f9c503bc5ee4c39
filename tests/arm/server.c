// Calls the kernels that it is linked with, for a program on another processor. emulated.py is the other side.
//
// A request is the function's name, some blocks of memory, and the arguments. The answer is those blocks again.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define FOUR(x, i) x[i], x[i + 1], x[i + 2], x[i + 3]
#define SIXTEEN(x, i) FOUR(x, i), FOUR(x, i + 4), FOUR(x, i + 8), FOUR(x, i + 12)

static void receive(void *target, size_t size) {
  if (fread(target, 1, size, stdin) != size) exit(0);
}

static int64_t next_number(void) {
  int64_t number;
  receive(&number, sizeof number);
  return number;
}

int main(void) {
  for (;;) {
    char name[64], *blocks[64];
    int64_t sizes[64], integers[48] = {0};
    double reals[4] = {0};
    receive(name, sizeof name);
    int64_t n_blocks = next_number();
    for (int i = 0; i < n_blocks; i++) {
      blocks[i] = malloc((sizes[i] = next_number()) + 1);
      receive(blocks[i], sizes[i]);
    }
    for (int64_t i = 0, n = next_number(); i < n; i++) {  // an address is a block and an offset in it
      int64_t block = next_number();
      integers[i] = next_number() + (block < 0 ? 0 : (int64_t)blocks[block]);
    }
    receive(reals, next_number() * sizeof(double));

    // Integers and doubles travel in separate registers, and a function ignores those that it does not expect.
    ((void (*)())dlsym(RTLD_DEFAULT, name))(SIXTEEN(integers, 0), SIXTEEN(integers, 16), SIXTEEN(integers, 32),
                                            FOUR(reals, 0));
    for (int i = 0; i < n_blocks; i++) fwrite(blocks[i], 1, sizes[i], stdout), free(blocks[i]);
    fflush(stdout);
  }
}
