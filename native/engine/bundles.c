/* What ranks tell each other in a large group's opening. collectives/engines/bundles.py describes the bytes. */
#include "engine/engine.h"

static size_t bytes_of_run(const Run *run)
{
    return sizeof *run + round_up(run->signature_size, 16) + round_up((size_t)run->count * run->attachment_size, 16);
}

static Run *first_run(const Buffer *bundle) { return (Run *)((Header *)bundle->start + 1); }
static Run *next_run(const Run *run) { return (Run *)((char *)run + bytes_of_run(run)); }
static Run *end_of(const Buffer *bundle) { return (Run *)(bundle->start + ((Header *)bundle->start)->size); }
static char *attachments_of(const Run *run) { return (char *)(run + 1) + round_up(run->signature_size, 16); }

static bool same_signature(const Run *a, const Run *b)
{
    return a->signature_size == b->signature_size && !memcmp(a + 1, b + 1, a->signature_size);
}

/* Adds a run to the bundle whose last run is `last`, or NULL, and gives the new last run. */
static Run *append(Header *bundle, Run *last, const Run *run, const char *signature, const char *attachments)
{
    bool extends = last && last->first + last->count == run->first && last->attachment_size == run->attachment_size &&
                   last->signature_size == run->signature_size && !memcmp(last + 1, signature, run->signature_size);
    if (!extends) {
        last = last ? next_run(last) : (Run *)(bundle + 1);
        *last = (Run){run->first, 0, run->signature_size, run->attachment_size};
        memcpy(last + 1, signature, round_up(run->signature_size, 16));
    }
    char *end = mempcpy(attachments_of(last) + (size_t)last->count * last->attachment_size, attachments,
                        (size_t)run->count * run->attachment_size);
    last->count += run->count;
    memset(end, 0, (char *)next_run(last) - end);
    bundle->size = (char *)next_run(last) - (char *)bundle;
    return last;
}

/* An empty bundle in the spare buffer. */
static Header *begin_bundle(Engine *engine, size_t most_bytes)
{
    if (most_bytes > LONGEST_BUNDLE)
        return fail(engine, "this call's headers are too long"), NULL;
    if (!reserve(engine, &engine->spare, most_bytes))
        return NULL;
    *(Header *)engine->spare.start = (Header){sizeof(Header), 0, engine->number, engine->group};
    return (Header *)engine->spare.start;
}

static bool keep(Engine *engine, Buffer *bundle)
{
    Buffer earlier = engine->records[engine->rank];
    engine->records[engine->rank] = *bundle;
    *bundle = earlier;
    return true;
}

bool bundle_own_record(Engine *engine)
{
    const Header *record = header_of(engine, engine->rank);
    size_t padded = round_up(record->signature_size, 16);
    Run own = {engine->rank, 1, record->signature_size, record->size - sizeof *record - padded};
    Header *bundle = begin_bundle(engine, sizeof *bundle + bytes_of_run(&own));
    if (!bundle)
        return false;
    append(bundle, NULL, &own, (const char *)(record + 1), (const char *)(record + 1) + padded);
    return keep(engine, &engine->spare);
}

/* How many ranks the bundle speaks for, or 0 if it is malformed. */
static size_t count_ranks(const Engine *engine, const Buffer *bundle)
{
    size_t count = 0, next_rank = 0;
    for (const Run *run = first_run(bundle), *end = end_of(bundle); run < end; run = next_run(run)) {
        size_t left = (const char *)end - (const char *)run;
        if (left < sizeof *run || !run->count || run->first < next_rank ||
            (next_rank = (size_t)run->first + run->count) > (size_t)engine->size || bytes_of_run(run) > left)
            return 0;
        count += run->count;
    }
    return count;
}

bool merge_bundle(Engine *engine, int peer)
{
    Buffer *own = &engine->records[engine->rank], *theirs = &engine->records[peer];
    size_t count = count_ranks(engine, theirs);
    if (!count)
        return fail(engine, "a peer sent malformed headers");
    if (count == (size_t)engine->size) /* this rank's own has been there and back */
        return keep(engine, theirs);
    Header *bundle = begin_bundle(engine, (size_t)header_of(engine, engine->rank)->size + header_of(engine, peer)->size);
    if (!bundle)
        return false;
    Run *a = first_run(own), *b = first_run(theirs), *last = NULL;
    while (a < end_of(own) || b < end_of(theirs)) {
        Run **next = b == end_of(theirs) || (a < end_of(own) && a->first < b->first) ? &a : &b;
        if (last && (*next)->first < last->first + last->count)
            return fail(engine, "a peer sent malformed headers");
        last = append(bundle, last, *next, (const char *)(*next + 1), attachments_of(*next));
        *next = next_run(*next);
    }
    return keep(engine, &engine->spare);
}

Outcome unpack_bundle(Engine *engine)
{
    const Buffer *bundle = &engine->records[engine->rank];
    if (count_ranks(engine, bundle) != (size_t)engine->size)
        return fail(engine, "a peer left some ranks' headers out"), FAILED;
    Outcome outcome = DONE;
    for (const Run *run = first_run(bundle); run < end_of(bundle); run = next_run(run)) {
        if (!same_signature(run, first_run(bundle)))
            outcome = DISAGREED;
        for (size_t i = 0; i < run->count; i++)
            engine->statements[run->first + i] =
                (Statement){{(char *)(run + 1), run->signature_size},
                            {attachments_of(run) + i * run->attachment_size, run->attachment_size}};
    }
    return outcome;
}
