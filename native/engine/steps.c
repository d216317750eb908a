/* Runs a plan's steps. */
#include "engine/engine.h"

/* Blocks are as long as the second-level cache allows, since each costs a system call for each peer. */
#define STAGING_BYTES ((size_t)256 << 10)
#define SHORTEST_BLOCK ((size_t)64 << 10)
#define LONGEST_COPY ((size_t)4 << 20)
#define PAGE 4096
#define LONGEST_SEND ((size_t)2 << 20)

/* A place made concrete. Memory that only a system call can reach has a lane, and `start` is then the peer's. */
typedef struct {
    char *start;
    Lane *lane;
    int rank;
    size_t done;
} Spot;

static const Exposure *exposures_of(const Engine *engine, int rank, uint32_t counts[2])
{
    Span attachment = attachment_of(engine, rank);
    if (attachment.size < 2 * sizeof *counts)
        return NULL;
    memcpy(counts, attachment.start, 2 * sizeof *counts);
    size_t size = 2 * sizeof *counts + ((size_t)counts[INPUT] + counts[OUTPUT]) * sizeof(Exposure);
    return attachment.size == size ? (const Exposure *)(attachment.start + 2 * sizeof *counts) : NULL;
}

static bool has_only_shared_arrays(const Engine *engine, int rank)
{
    uint32_t counts[2];
    const Exposure *exposures = exposures_of(engine, rank, counts);
    for (size_t i = 0; exposures && i < (size_t)counts[INPUT] + counts[OUTPUT]; i++)
        if (exposures[i].size && exposures[i].arena_offset < 0)
            return false;
    return true;
}

/* Such a rank expects the direct plan, so it takes no early steps. */
static bool expects_direct(const Engine *engine, int rank)
{
    const Call *call = engine->call;
    return call->direct.words && (call->always_direct || has_only_shared_arrays(engine, rank));
}

/* Before any step runs, because a mapping may move as it grows. What cannot be mapped is reached by system call. */
static bool map_shared_arrays(Engine *engine)
{
    for (int rank = 0; rank < engine->size; rank++) {
        uint32_t counts[2];
        Lane *lane = engine->lanes[rank];
        const Exposure *exposures = lane && lane->arena ? exposures_of(engine, rank, counts) : NULL;
        for (size_t i = 0; exposures && i < (size_t)counts[INPUT] + counts[OUTPUT]; i++)
            if (exposures[i].arena_offset >= 0 &&
                !lane_map_arena(lane, exposures[i].arena_offset + exposures[i].size) && !lane->pid)
                return fail(engine, "a peer's shared array cannot be mapped; is `ulimit -v` too low?");
    }
    return true;
}

static Span remote_span(const Engine *engine, const Place *place, Spot *spot)
{
    uint32_t counts[2];
    const Exposure *exposure = exposures_of(engine, place->owner, counts);
    Lane *lane = engine->lanes[place->owner];
    if (!exposure || place->index >= counts[place->space] || !lane || !lane->in)
        return (Span){0};
    exposure += (place->space == OUTPUT ? counts[INPUT] : 0) + place->index;
    size_t offset = exposure->arena_offset;
    if (offset < lane->arena_bytes && exposure->size <= lane->arena_bytes - offset)
        return (Span){lane->arena + offset, exposure->size};
    spot->lane = lane;
    spot->rank = place->owner;
    bool wraps = exposure->size > UINTPTR_MAX - exposure->address;
    return lane->pid && !wraps ? (Span){(char *)(uintptr_t)exposure->address, exposure->size} : (Span){0};
}

static Span window_span(const Lane *lane, bool own)
{
    return lane && lane->in ? (Span){window_of(lane, own ? lane->out : lane->in), lane->ring_bytes} : (Span){0};
}

static bool locate(Engine *engine, const Place *place, size_t size, Spot *spot)
{
    Span span = {0};
    *spot = (Spot){0};
    if (place->owner != HERE)
        span = remote_span(engine, place, spot);
    else if (place->space == SCRATCH)
        span = (Span){engine->scratch.start, engine->scratch.capacity};
    else if (place->space == ATTACHED && place->index < engine->size)
        span = attachment_of(engine, place->index);
    else if (place->space >= OWN_WINDOW && place->index < engine->size)
        span = window_span(engine->lanes[place->index], (place->space == OWN_WINDOW) != engine->has_traded_windows);
    else if (place->space <= OUTPUT && place->index < engine->array_counts[place->space])
        span = engine->arrays[place->space][place->index];
    size_t offset = place->offset + (place->space <= OUTPUT ? engine->shift : 0);
    if (offset + size > span.size)
        return fail(engine, "a step lies outside the memory that this rank or a peer supplied");
    spot->start = span.start + offset;
    return true;
}

/* Counts what a step moved through a window or a peer's array. The array's owner cannot see that, so it is told. */
static inline void count_place(Engine *engine, const Place *place, int direction, size_t size)
{
    if (!size) /* then the place may have no lane */
        return;
    if (place->owner != HERE) {
        Lane *lane = engine->lanes[place->owner];
        atomic_fetch_add(direction == SENT ? &lane->out->given : &lane->out->taken, count_bytes(lane, direction, size));
    } else if (place->space >= OWN_WINDOW)
        count_bytes(engine->lanes[place->index], direction, size);
}

static void count_peers_reaches(Engine *engine)
{
    for (int rank = 0; rank < engine->size; rank++) {
        Lane *lane = engine->lanes[rank];
        if (lane && lane->in) {
            count_bytes(lane, SENT, atomic_exchange(&lane->in->taken, 0));
            count_bytes(lane, RECEIVED, atomic_exchange(&lane->in->given, 0));
        }
    }
}

static size_t advance(Lane *lane, const Step *step, Spot *spot)
{
    char *next = spot->start + spot->done;
    size_t left = step->length - spot->done;
    size_t moved = step->action == SEND ? lane_write(lane, &(struct iovec){next, least(left, LONGEST_SEND)}, 1, 0)
                                        : lane_read(lane, next, left);
    (step->action == SEND ? lane_signal_written : lane_signal_read)(lane);
    spot->done += moved;
    return moved;
}

static bool run_round(Engine *engine, const Step *steps, int count)
{
    Spot *spots = (Spot *)engine->workspace.start;
    Stall stall = {0};
    for (int i = 0; i < count; i++)
        if (!locate(engine, steps[i].targets, steps[i].length, &spots[i]) ||
            ((steps[i].peer == engine->rank || !steps[i].length) && !fail(engine, "a transfer is empty or circular")))
            return false;
    for (;;) {
        size_t moved = 0;
        int need_count = 0;
        for (int i = 0; i < count; i++) {
            const Step *step = &steps[i];
            if (spots[i].done == step->length ||
                (step->follows >= 0 && spots[step->follows].done < steps[step->follows].length))
                continue;
            Lane *lane = engine->lanes[step->peer];
            moved += advance(lane, step, &spots[i]);
            if (spots[i].done < step->length)
                engine->needs[need_count++] = (Need){lane, step->peer, step->action == SEND ? POLLOUT : POLLIN};
        }
        if (!need_count)
            return true;
        if (moved)
            stall = (Stall){0};
        if (!(moved ? keep_going(engine) : wait_for(engine, &stall, need_count)))
            return false;
    }
}

static bool fetch(Engine *engine, char *into, const Spot *from, size_t offset, size_t size)
{
    return pull(from->lane, into, (uintptr_t)from->start + offset, size) || lose(engine, from->rank);
}

static bool deliver(Engine *engine, const Spot *to, size_t offset, const char *from, size_t size)
{
    return push(to->lane, (uintptr_t)to->start + offset, from, size) || lose(engine, to->rank);
}

static bool run_copy(Engine *engine, const Step *step)
{
    Spot to, from;
    if (!locate(engine, step->targets, step->length, &to) || !locate(engine, step->sources, step->length, &from))
        return false;
    if (!to.lane && !from.lane && to.start == from.start)
        return true;
    for (size_t done = 0, size; done < step->length; done += size) {
        size = least(step->length - done, LONGEST_COPY);
        if (!to.lane && !from.lane)
            copy(to.start + done, from.start + done, size);
        else if (!(from.lane ? fetch(engine, to.start + done, &from, done, size)
                             : deliver(engine, &to, done, from.start + done, size)))
            return false;
        if (!keep_going(engine))
            return false;
    }
    count_place(engine, step->targets, SENT, step->length);
    count_place(engine, step->sources, RECEIVED, step->length);
    return true;
}

/* Whether the first step empties a part of a window that the second fills again. */
static bool is_refill(const Step *step)
{
    return step[0].action == COPY && step[1].action == COPY && step[0].length && step[0].length == step[1].length &&
           step[0].sources->space == OWN_WINDOW && step[0].targets->owner == HERE && step[1].sources->owner == HERE &&
           memcmp(step[0].sources, step[1].targets, sizeof(Place)) == 0;
}

/* One pass takes each line from the peer's cache once, where two would fetch it and then claim it. */
static bool run_refill(Engine *engine, const Step *step)
{
    Spot result, window, input;
    size_t size = step->length;
    if (!locate(engine, step[0].targets, size, &result) || !locate(engine, step[0].sources, size, &window) ||
        !locate(engine, step[1].sources, size, &input))
        return false;
    copy_through(result.start, window.start, input.start, size);
    count_place(engine, step[0].sources, RECEIVED, size);
    count_place(engine, step[1].targets, SENT, size);
    return true;
}

static bool run_fill(Engine *engine, const Step *step)
{
    Spot to;
    if (!locate(engine, step->targets, step->length, &to))
        return false;
    for (size_t done = 0, size; done < step->length; done += size) {
        memset(to.start + done, step->peer, size = least(step->length - done, LONGEST_COPY));
        if (!keep_going(engine))
            return false;
    }
    return true;
}

/* Half a page from the other address, where the kernel's copy between them is at its fastest (see copy.c). */
static char *opposite(char *page, const char *other) { return page + (((uintptr_t)other + PAGE / 2) % PAGE); }

/* Each block is fetched, reduced and delivered while it is still in cache. */
static bool run_reduce(Engine *engine, const Step *step)
{
    const Arithmetic *arithmetic = &engine->call->arithmetic;
    int place_count = step->target_count + step->source_count, staged = 0;
    Spot *targets = (Spot *)engine->workspace.start, *sources = targets + step->target_count;
    Operand *operands = (Operand *)(targets + place_count);
    char **stores = (char **)(operands + step->source_count);
    bool partial = step->targets->partial, any_near = false;
    bool is_complex = arithmetic->dtype == COMPLEX64 || arithmetic->dtype == COMPLEX128;
    size_t target_size = item_size(arithmetic->dtype, partial), widest = item_size(arithmetic->dtype, true);
    for (int i = 0; i < place_count; i++) {
        const Place *place = step->targets + i;
        size_t size = item_size(arithmetic->dtype, place->partial);
        if (!locate(engine, place, step->length * size, &targets[i]))
            return false;
        if ((uintptr_t)targets[i].start & ((is_complex ? size / 2 : size) - 1))
            return fail(engine, "a reduction's values are misaligned in the memory that this rank or a peer supplied");
        if (i < step->target_count)
            any_near |= !targets[i].lane;
        else
            staged += targets[i].lane != NULL;
    }
    size_t block = LONGEST_COPY;
    if (staged || !any_near) {
        block = STAGING_BYTES / (staged ? staged : 1) / SHORTEST_BLOCK * SHORTEST_BLOCK;
        block = block ? block : SHORTEST_BLOCK;
        if (!reserve(engine, &engine->staging, (staged + 1) * (block + PAGE)))
            return false;
    }

    for (size_t first = 0, count; first < step->length; first += count) {
        count = least(step->length - first, block >> __builtin_ctzl(widest));
        char *stage = engine->staging.start;
        int store_count = 0;
        for (int i = 0; i < step->source_count; i++) {
            const Place *place = step->sources + i;
            size_t size = item_size(arithmetic->dtype, place->partial);
            operands[i] = (Operand){sources[i].start + first * size, place->depth, place->partial};
            if (!sources[i].lane)
                continue;
            char *into = opposite(stage, operands[i].start);
            if (!fetch(engine, into, &sources[i], first * size, count * size))
                return false;
            operands[i].start = into;
            stage += block + PAGE;
        }
        for (int i = 0; i < step->target_count; i++)
            if (!targets[i].lane)
                stores[store_count++] = targets[i].start + first * target_size;
        if (!store_count)
            stores[store_count++] = opposite(stage, targets->start + first * target_size);
        reduce(arithmetic, operands, step->source_count, stores, store_count, partial, count);
        for (int i = 0; i < step->target_count; i++)
            if (targets[i].lane && !deliver(engine, &targets[i], first * target_size, stores[0], count * target_size))
                return false;
        if (!keep_going(engine))
            return false;
    }
    for (int i = 0; i < place_count; i++) {
        const Place *place = step->targets + i;
        if (place->owner != HERE || place->space >= OWN_WINDOW)
            count_place(engine, place, i < step->target_count ? SENT : RECEIVED,
                        step->length * item_size(arithmetic->dtype, place->partial));
    }
    return true;
}

static bool confirm(Engine *engine, int rank)
{
    Lane *lane = engine->lanes[rank];
    if (!lane || !lane->in)
        return fail(engine, "only a peer in shared memory can be confirmed");
    return peer_is_present(lane) || lose(engine, rank);
}

static bool run_steps(Engine *engine, const Step *round, const Step *end)
{
    for (const Step *step = round; step < end; step++) {
        if (step->action == SEND || step->action == RECEIVE)
            continue;
        if (step + 1 < end && is_refill(step)) {
            if (!run_refill(engine, step++))
                return false;
        } else if (!(step->action == AWAIT    ? run_round(engine, round, step - round)
                     : step->action == COPY   ? run_copy(engine, step)
                     : step->action == REDUCE ? run_reduce(engine, step)
                     : step->action == FILL   ? run_fill(engine, step)
                                              : confirm(engine, step->peer)))
            return false;
        round = step + 1;
    }
    return true;
}

/* After this rank has written its record, and before it sends it. */
bool run_early_steps(Engine *engine)
{
    const Plan *plan = &engine->call->streamed;
    engine->shift = 0;
    if (!plan->outline.early_steps || expects_direct(engine, engine->rank))
        return true;
    return run_steps(engine, plan->steps, plan->steps + plan->outline.early_steps);
}

bool run_plan(Engine *engine)
{
    const Call *call = engine->call;
    int expecting_direct = 0;
    for (int rank = 0; call->direct.words && rank < engine->size; rank++)
        expecting_direct += expects_direct(engine, rank);
    bool direct = expecting_direct == engine->size;
    const Plan *plan = direct ? &call->direct : &call->streamed;
    const Outline *outline = &plan->outline;
    const Step *loop_start = plan->steps + outline->loop_start, *loop_stop = plan->steps + outline->loop_stop;
    /* If some rank left its windows empty, the opening did not say that they are full, and a round must. */
    const Step *first = plan->steps;
    if (!expecting_direct)
        first += outline->steps_to_skip;
    else if (!expects_direct(engine, engine->rank))
        first += outline->early_steps;
    loop_stop = loop_stop < first ? first : loop_stop;
    engine->shift = 0;
    if ((engine->unlinked && !link_peers(engine, plan)) || (direct && !map_shared_arrays(engine)))
        return false;
    if (!reserve(engine, &engine->scratch, outline->scratch_bytes) ||
        !reserve(engine, &engine->workspace, plan->widest * (sizeof(Spot) + sizeof(Operand) + sizeof(char *))) ||
        !run_steps(engine, first, loop_stop))
        return false;
    for (int64_t repeat = 0; repeat < outline->repeats; repeat++) {
        engine->shift += outline->stride;
        release_gil(engine); /* only then do signals and deadlines get a turn */
        if (!run_steps(engine, loop_start, loop_stop) || !keep_going(engine))
            return false;
    }
    if (!run_steps(engine, loop_stop, plan->steps + plan->count))
        return false;
    if (direct)
        count_peers_reaches(engine);
    engine->has_traded_windows ^= outline->trades_windows != 0;
    return true;
}
