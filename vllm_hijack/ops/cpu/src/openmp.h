// The OpenMP runtime that torch has loaded. Python finds it, so this library links none of its own.
typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*rank)(void);
    int (*size)(void);
} OpenMP;

extern OpenMP openmp;
