/* The order in which one epoch visits the samples. data.py holds the same algorithm in Python. */
#include <stdint.h>

static uint64_t splitmix64(uint64_t *state) {
    uint64_t z = (*state += 0x9E3779B97F4A7C15u);
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

/* Fill `order` with a Fisher-Yates shuffle of 0 to count - 1. */
void sample_order(int64_t *order, int64_t count, uint64_t seed) {
    for (int64_t i = 0; i < count; i++) {
        order[i] = i;
    }
    for (int64_t i = count - 1; i > 0; i--) {
        uint64_t j = splitmix64(&seed) % (uint64_t)(i + 1);
        int64_t held = order[i];
        order[i] = order[j];
        order[j] = held;
    }
}
