// Prints what this machine's cores can read, in GB/s, and compute, in float32 GFLOP/s.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
typedef float vec __attribute__((vector_size(64)));
#else
typedef float vec __attribute__((vector_size(32)));
#endif

enum { BYTES = 1 << 30, STREAMS = 4, CHAINS = 12, STEPS = 1 << 25, TRIES = 7 };
volatile float sink = 0.5f;

int main(void) {
    vec *data = aligned_alloc(1 << 21, BYTES);
    madvise(data, BYTES, MADV_HUGEPAGE);
    memset(data, 0, BYTES);
    double read = 0, computed = 0;
    for (int try = 0; try < TRIES; try++) {
        double start = omp_get_wtime();
#pragma omp parallel
        {
            long each = BYTES / sizeof(vec) / STREAMS / omp_get_num_threads();
            vec sums[STREAMS] = {0}, *own = data + omp_get_thread_num() * STREAMS * each;
            for (long i = 0; i < each - 1024; i++)
                for (int s = 0; s < STREAMS; s++) sums[s] += own[s * (each - 40) + i];
            for (int s = 0; s < STREAMS; s++) sink += sums[s][0] * sums[s][7];
        }
        double middle = omp_get_wtime();
#pragma omp parallel
        {
            vec x = sink - (vec){0}, sums[CHAINS];
            for (int c = 0; c < CHAINS; c++) sums[c] = x * (float)c;
            for (long i = 0; i < STEPS; i++)
                for (int c = 0; c < CHAINS; c++) sums[c] = sums[c] * x + x;
            for (int c = 0; c < CHAINS; c++) sink += (sums[c][0] != sums[c][7]);
        }
        double rate = 2.0 * STEPS * CHAINS * sizeof(vec) / 4 * omp_get_max_threads() /
                      (omp_get_wtime() - middle);
        if (rate > computed) computed = rate;
        if (BYTES / (middle - start) > read) read = BYTES / (middle - start);
    }
    printf("%.1f %.0f\n", read / 1e9, computed / 1e9);
}
