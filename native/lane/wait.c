#include "lane/wait.h"

#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#define SPINS_BETWEEN_CLOCKS 16
#define LONGEST_SPIN (5 * MICROSECOND)
#define LONGEST_LINGER MILLISECOND
/* A longer yield means that another thread needs this core. Each one may then cost a whole time slice, whereas a
 * sleeper is run as soon as it wakes. So the reader of an op stream does not linger again for a while. */
#define LONGEST_LONE_YIELD MILLISECOND
#define CROWDED_FOR (100 * MILLISECOND)

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Spinning is useless for a peer that needs this very core, and saves little beside a socket's system calls. */
static bool worth_spinning(const Need *needs, int count)
{
    int cpu = sched_getcpu();
    for (const Need *need = needs; need < needs + count; need++)
        if (!need->lane->in || atomic_load_explicit(&need->lane->in->writer_cpu, memory_order_relaxed) == cpu)
            return false;
    return true;
}

bool linger(Stall *stall, const Need *needs, int count)
{
    bool spins = stall_length(stall) < LONGEST_SPIN && worth_spinning(needs, count);
    if (spins && ++stall->spins % SPINS_BETWEEN_CLOCKS) {
        relax();
        return true;
    }
    stall->latest = now();
    if (!stall->since)
        stall->since = stall->latest;
    if (stall_length(stall) >= LONGEST_LINGER)
        return false;
    if (!spins) {
        stall->yields++;
        sched_yield();
    }
    return true;
}

static struct timespec as_timespec(int64_t nanoseconds)
{
    return nanoseconds > 0 ? (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}
                           : (struct timespec){0, 0};
}

static _Atomic uint32_t *sleeper(const Need *need)
{
    return need->event == POLLIN ? &need->lane->in->reader_sleeps : &need->lane->out->writer_sleeps;
}

static bool is_met(const Need *need)
{
    Lane *lane = need->lane;
    if (!lane->in)
        return need->event == POLLIN &&
               (lane->lookahead_start < lane->lookahead_end || (lane->session && session_holds_bytes(lane->session)));
    return need->event == POLLIN ? ring_readable(lane) : ring_has_room(lane, LONGEST_FRAME);
}

static void silence_bell(Lane *lane)
{
    char rings[64];
    ssize_t count = recv(lane->socket, rings, sizeof rings, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR))
        lane_end(lane, ECONNRESET);
}

bool sleep_on(const Need *needs, int count, struct pollfd *sockets, int alarm, int64_t nanoseconds)
{
    for (int i = 0; i < count; i++) {
        Lane *lane = needs[i].lane;
        sockets[i] = (struct pollfd){lane->ended ? -1 : lane->socket, lane->in ? POLLIN : needs[i].event};
        if (lane->in)
            atomic_store(sleeper(&needs[i]), ON_BELL);
    }
    sockets[count] = (struct pollfd){alarm, POLLIN};
    /* Either this look sees what the peer did, or the peer sees that it must ring. */
    atomic_thread_fence(memory_order_seq_cst);
    for (int i = 0; i < count; i++)
        if (!needs[i].lane->ended && is_met(&needs[i]))
            nanoseconds = 0;
    struct timespec limit = as_timespec(nanoseconds);
    bool interrupted = ppoll(sockets, count + 1, &limit, NULL) < 0;
    for (int i = 0; i < count; i++)
        if (needs[i].lane->in) {
            atomic_store(sleeper(&needs[i]), AWAKE);
            if (sockets[i].revents)
                silence_bell(needs[i].lane);
        }
    return interrupted || sockets[count].revents;
}

bool await_bytes(Lane *lane, int alarm, const _Atomic char *is_summoned, int64_t nanoseconds)
{
    Stall stall = {0};
    Need need = {lane, 0, POLLIN};
    struct pollfd sockets[2];
    bool has_bytes, is_woken = false;
    lane->users++;
    Py_BEGIN_ALLOW_THREADS
    int64_t began = now();
    bool may_linger = began >= lane->crowded_until;
    while (!(has_bytes = lane_has_bytes(lane)) && !lane->ended && !is_woken && !(is_summoned && *is_summoned)) {
        if (may_linger) {
            unsigned yields = stall.yields;
            may_linger = linger(&stall, &need, 1) && stall_length(&stall) < nanoseconds;
            if (stall.yields > yields && now() - stall.latest > LONGEST_LONE_YIELD) {
                lane->crowded_until = stall.latest + CROWDED_FOR;
                may_linger = false;
            }
            continue;
        }
        int64_t left = began + nanoseconds - now();
        is_woken = sleep_on(&need, 1, sockets, alarm, left) || left <= 0;
    }
    Py_END_ALLOW_THREADS
    lane_unpin(lane);
    return has_bytes && !lane->closed;
}

static void prepare_to_sleep(Lane *lane)
{
    atomic_store(&lane->out->writer_sleeps, ON_FUTEX);
    atomic_thread_fence(memory_order_seq_cst);
}

static void sleep_unless(Lane *lane, bool ready, int64_t nanoseconds)
{
    struct timespec limit = as_timespec(nanoseconds < TICK ? nanoseconds : TICK);
    if (!ready)
        syscall(SYS_futex, &lane->out->writer_sleeps, FUTEX_WAIT, ON_FUTEX, &limit, NULL, 0);
    atomic_store(&lane->out->writer_sleeps, AWAKE);
}

void sleep_for_room(Lane *lane, int64_t nanoseconds)
{
    if (lane->out) {
        prepare_to_sleep(lane);
        sleep_unless(lane, ring_has_room(lane, LONGEST_FRAME), nanoseconds);
    } else {
        struct timespec limit = as_timespec(nanoseconds);
        ppoll(&(struct pollfd){lane->socket, POLLOUT}, 1, &limit, NULL);
    }
}

void sleep_until_changed(Lane *lane, _Atomic uint64_t *word, uint64_t seen, int64_t nanoseconds)
{
    prepare_to_sleep(lane);
    sleep_unless(lane, atomic_load(word) != seen, nanoseconds);
}
