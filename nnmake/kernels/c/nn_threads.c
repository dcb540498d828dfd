#include "nn_threads.h"

/* A thread that waits polls, and then yields. To yield may cost it the core for milliseconds, but
 * to poll is wasted if the thread that it waits for needs that core. So it polls for long only
 * where its last wait ended while it polled, which shows that the other has a core of its own.
 *
 * A worker leaves after so many yields. All that takes about a millisecond, beside which starting
 * it again costs little. */
enum { FEW_POLLS = 1000, MANY_POLLS = 25000, YIELDS = 2000 };

NN_INLINE void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__ARM_ARCH_7A__)
  __asm__ volatile("yield");
#endif
}

/* The counter's value once it is no longer `old`, or else `old` after the last yield. */
NN_INLINE unsigned changed(const unsigned *counter, unsigned old, int *runs_beside) {
  const int polls = *runs_beside ? MANY_POLLS : FEW_POLLS;
  unsigned now;
  int turn = 0;
  while ((now = __atomic_load_n(counter, __ATOMIC_ACQUIRE)) == old && turn < polls + YIELDS) {
    if (turn++ < polls) relax();
    else nn_yield();
  }
  if (turn) *runs_beside = turn <= polls;
  return now;
}

static void *work(void *self) {
  nn_member *const member = self;
  nn_team *const team = member->team;
  for (unsigned seen = 0;;) {
    const unsigned round = changed(&team->round, seen, &member->runs_beside);
    if (round == seen) break;
    seen = round;
    /* A round lasts until its shares are done, so after a claim the task is still that round's. */
    if (!nn_claim(member, round)) continue;
    if (!team->task) return NULL;
    team->task(team->argument, (int)(member - team->members));
    __atomic_fetch_sub(&team->unfinished, 1, __ATOMIC_RELEASE);
  }
  __atomic_store_n(&member->has_left, 1, __ATOMIC_RELAXED);
  return NULL;
}

NN_INLINE void join(nn_member *member) {
  if (member->is_started) nn_join_thread(member->thread);
  member->is_started = member->has_left = 0;
}

void nn_team_offer(nn_team *team, nn_task *task, void *argument) {
  team->task = task;
  team->argument = argument;
  __atomic_store_n(&team->unfinished, (unsigned)team->size, __ATOMIC_RELAXED);
  __atomic_store_n(&team->round, team->round + 1, __ATOMIC_RELEASE);
  for (int i = 1; task && i < team->size; i++) {
    nn_member *const member = &team->members[i];
    if (member->team && !__atomic_load_n(&member->has_left, __ATOMIC_RELAXED)) continue;
    join(member);
    member->team = team;
    member->is_started = nn_start_thread(&member->thread, work, member);
  }
}

void nn_team_wait(nn_team *team) {
  for (unsigned left = __atomic_load_n(&team->unfinished, __ATOMIC_ACQUIRE); left;)
    left = changed(&team->unfinished, left, &team->members[0].runs_beside);
}

void nn_team_end(nn_team *team) {
  nn_team_offer(team, NULL, NULL);
  for (int i = 1; i < team->size; i++) join(&team->members[i]);
}
