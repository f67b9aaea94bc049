// A kernel runs on a team: torch's own OpenMP threads, so that two pools never spin side by side.
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "openmp.h"

enum { BUFFERS = 8 };

typedef struct Team Team;
typedef struct {
    void (*work)(Team *, const void *);
    const void *arguments;
    float *buffers[BUFFERS];
    _Atomic i64 arrived ALIGNED, claimed, round ALIGNED;
} Job;

struct Team {
    i64 rank, size;
    Job *job;
    float **buffers;
};

// Waits for the whole team. OpenMP's barrier would make a system call each time.
static void meet(Team *team) {
    Job *job = team->job;
    i64 round = job->round;
    if (++job->arrived == team->size) {
        job->arrived = job->claimed = 0;
        job->round++;
    }
    for (i64 spins = 0; job->round == round; spins++) {
        _mm_pause();
        if (spins > 2000)
            sched_yield();  // with more threads than cores, the one we wait for needs ours
    }
}

// The number of a task that no one else has. Numbers start again after each `meet`.
INLINE i64 claim(Team *team) { return team->job->claimed++; }

// Where this member's share of `n` things begins and ends. Shares are multiples of `unit`.
INLINE i64 share_start(Team *team, i64 n, i64 unit) {
    return least(n, count_of(n, unit) * team->rank / team->size * unit);
}
INLINE i64 share_end(Team *team, i64 n, i64 unit) {
    return least(n, count_of(n, unit) * (team->rank + 1) / team->size * unit);
}
#define EACH_OWN(i, team, n) \
    for (i64 i = share_start(team, n, 1), end_ = share_end(team, n, 1); i < end_; i++)

static void join(void *shared) {
    Job *job = shared;
    Team team = {openmp.rank(), openmp.size(), job, job->buffers};
    job->work(&team, job->arguments);
}

// Runs `work` with a buffer of each of these numbers of floats. Returns 1 if memory ran out.
static int run(void (*work)(Team *, const void *), const void *arguments, int threads,
               const i64 sizes[BUFFERS]) {
    Job job = {.work = work, .arguments = arguments};
    int failed = 0;
    for (int i = 0; i < BUFFERS; i++)
        if (sizes[i]) failed |= !!posix_memalign((void **)&job.buffers[i], 64, 4 * sizes[i]);
    if (!failed && threads > 1 && openmp.parallel)
        openmp.parallel(join, &job, threads, 0);
    else if (!failed)
        work(&(Team){0, 1, &job, job.buffers}, arguments);
    for (int i = 0; i < BUFFERS; i++) free(job.buffers[i]);
    return failed;
}
#define SIZES(...) ((const i64[BUFFERS]){__VA_ARGS__})
