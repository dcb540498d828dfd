/* Shares a layer between threads: those of the caller's hook, or a team of our own.
 *
 * A team lies on the caller's stack for one call, or in its memory for many, so nothing is global.
 * Its workers start at the first shared layer, and spin between layers. One that finds no work for
 * long leaves, and is started again on demand. Where no thread can be started, the calling thread
 * does every share itself. */
#pragma once

#include "nn_config.h"
#include "nn_scalar.h"
#include "nn_system.h"

typedef void nn_task(void *argument, int share);
typedef void nn_parallel_for(void *user, nn_task *task, void *argument, int shares);

typedef struct {
  struct nn_team *team;
  nn_thread thread;
  unsigned claimed; /* the last round in which someone took this member's share */
  unsigned taken;   /* the iterations of its share that have been handed out */
  int is_started, has_left;
  int runs_beside;  /* whether the threads that it last waited for ran meanwhile */
  char apart[60]; /* from the next member's cache line */
} nn_member;

/* All zero at first, as are its members, of which the first is the calling thread. */
typedef struct nn_team {
  nn_parallel_for *hook;
  void *user;
  nn_member *members;
  int size;
  nn_task *task; /* null to end the workers */
  void *argument;
  unsigned round, unfinished;
} nn_team;

#define nn_team_offer NN_SYMBOL(team_offer)
void nn_team_offer(nn_team *team, nn_task *task, void *argument);
#define nn_team_wait NN_SYMBOL(team_wait)
void nn_team_wait(nn_team *team);
#define nn_team_end NN_SYMBOL(team_end)
void nn_team_end(nn_team *team);

/* Whether this thread is the one to do the member's share of that round. */
NN_INLINE int nn_claim(nn_member *member, unsigned round) {
  unsigned before = round - 1;
  return __atomic_compare_exchange_n(&member->claimed, &before, round, 0, __ATOMIC_ACQ_REL,
                                     __ATOMIC_RELAXED);
}

/* The next of `count` iterations for a share, or -1. When its own run out, it helps the others. */
NN_INLINE ptrdiff_t nn_take(nn_team *team, ptrdiff_t share, ptrdiff_t count, const int shares) {
  for (int turn = 0; turn < shares; turn++) {
    const ptrdiff_t owner = (share + turn) % shares;
    const ptrdiff_t next = (owner * count + shares - 1) / shares +
        (ptrdiff_t)__atomic_fetch_add(&team->members[owner].taken, 1, __ATOMIC_RELAXED);
    if (next * shares < (owner + 1) * count) return next;
  }
  return -1;
}

/* A share goes to the same thread in every layer, whose cache holds its input. The caller takes
 * any that is still open after its own, so it never waits for a thread that has not begun. */
NN_INLINE void nn_parallel(nn_team *team, nn_task *task, void *argument) {
  for (int share = 0; share < team->size; share++) team->members[share].taken = 0;
  if (team->hook) {
    team->hook(team->user, task, argument, team->size);
    return;
  }
  nn_team_offer(team, task, argument);
  for (int share = 0; share < team->size; share++) {
    if (!nn_claim(&team->members[share], team->round)) continue;
    task(argument, share);
    __atomic_fetch_sub(&team->unfinished, 1, __ATOMIC_RELAXED);
  }
  nn_team_wait(team);
}
