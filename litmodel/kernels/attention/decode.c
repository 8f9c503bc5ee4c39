// Attention for single queries, against a dense or paged cache.
//
//     y = Σ_j softmax_j(score_mod(q · k_j * scale)) v_j
//
// over  p - window < j <= p  and  j < input_pos_maxp1,  where mask_mod keeps j.
//
// The keys are walked a tile at a time, with the softmax of softmax.h. All the heads of a query group use a tile while
// it is in the processor's cache, so it is read from memory once. If there are too few groups to keep the threads busy,
// each one's tiles are split among them, and are folded together at the end (Flash-Decoding).
//
// A narrow cache is widened as it is loaded.
#include "../cache.h"
#include "mods.h"
#include "softmax.h"

#define KEY_VECTORS (KEYS / LANES)
#define AT_ONCE 4  // vectors of sums that are worked on together, which hides the delay of an addition

// One head's softmax, over one tile or over all those so far.
typedef struct {
  float max;  // of the scores
  float sum;  // Σ exp(score - max)
  float acc[];  // Σ exp(score - max) v
} Softmax;

INLINE Softmax *softmax_at(float *all, i64 index, i64 head_size) { return (Softmax *)(all + index * (2 + head_size)); }

INLINE void start_softmax(Softmax *state, const float *sink, i64 head_size) {
  state->max = first_max(sink), state->sum = first_sum(sink);
  memset(state->acc, 0, 4 * head_size);
}

static void fold_tile(Softmax *state, const Softmax *tile, i64 head_size) {
  floats max = full(state->max), sum = full(state->sum);
  Shares shares = fold(&max, &sum, full(tile->max), full(tile->sum));
  state->max = max[0], state->sum = sum[0];
  for (i64 c = 0; c < head_size; c += LANES) {
    floats before = load(state->acc + c, head_size - c) * shares.before;
    store(state->acc + c, multiply_add(load(tile->acc + c, head_size - c), shares.tile, before), head_size - c);
  }
}

// Which of `count` keys the mask keeps, from key `first.kv_idx` on. Returns whether it keeps any.
INLINE int32_t find_kept(int32_t *kept, const Mods *mods, At first, i64 count) {
  int32_t any = 0;
  EACH_LANE for (int j = 0; j < count; j++)
    any |= kept[j] = mask_mod(mods, (At){first.b, first.h, first.q_idx, first.kv_idx + j});
  return any;
}

// Up to KEYS keys or values. slots[j] says at which byte the j-th starts, and past `count` the last is repeated.
typedef struct {
  const char *data;
  const i64 *slots;
  i64 count;
} Slots;

// The numbers of the j-th from channel c on. Memory is meanwhile asked for the same part of `later`.
INLINE floats read_from(i64 format, Slots tile, i64 j, i64 c, i64 head_size, Slots later) {
  const char *slot = tile.data + tile.slots[j];
  __builtin_prefetch(later.data + later.slots[j] + c * number_bytes(format));
  return load_slot(format, slot, c, head_size) * scale_of(format, slot, head_size);
}

// The scores of a group's heads, which have their queries at q. The keys are transposed, so that each has a lane.
INLINE void score_tile(i64 format, floats scores[][KEY_VECTORS], const float *q, i64 n_heads, Slots keys, Slots values,
                       i64 head_size, float scale) {
  memset(scores, 0, n_heads * sizeof *scores);
  for (i64 c = 0; c < head_size; c += LANES) {
    floats ALIGNED turned[KEY_VECTORS][LANES];
    for (int v = 0; v < KEY_VECTORS; v++) {
      floats square[LANES] = {0};
      if (v * LANES < keys.count) {
        for (int j = 0; j < LANES; j++) square[j] = read_from(format, keys, v * LANES + j, c, head_size, values);
        transpose(square);
      }
      for (int i = 0; i < LANES; i++) turned[v][i] = square[i];
    }
    for (i64 head = 0; head < n_heads; head++) {
      float query[LANES];
      store(query, load(q + head * head_size + c, head_size - c) * scale, LANES);
      floats sums[KEY_VECTORS];
      for (int v = 0; v < KEY_VECTORS; v++) sums[v] = scores[head][v];
      for (int i = 0; i < LANES; i++)
        for (int v = 0; v < KEY_VECTORS; v++) sums[v] = multiply_add(turned[v][i], full(query[i]), sums[v]);
      for (int v = 0; v < KEY_VECTORS; v++) scores[head][v] = sums[v];
    }
  }
}

// From one head's scores to its softmax over this tile alone. They are also left in `saved`, unless that is NULL.
INLINE void attend(i64 format, Softmax *tile, float *scores, Slots values, Slots next_keys, i64 head_size,
                   const Mods *mods, At first, float *saved) {
  i64 count = values.count;
  int32_t kept[KEYS];
  if (HAS_MASK_MOD) find_kept(kept, mods, first, count);
  EACH_LANE for (int j = 0; j < count; j++) {
    float score = score_mod(mods, (At){first.b, first.h, first.q_idx, first.kv_idx + j}, scores[j]);
    scores[j] = !HAS_MASK_MOD || kept[j] ? score : -INFINITY;
  }
  for (i64 j = 0; j < count && saved; j += LANES) store(saved + j, load(scores + j, LANES), count - j);

  floats max = full(LOWEST);
  for (int j = 0; j < count; j += LANES) max = larger(where(lanes_below(count - j), load(scores + j, LANES), max), max);
  max = largest_lane(max);
  float weights[KEYS];
  for (int j = 0; j < count; j += LANES) store(weights + j, exp_lanes(load(scores + j, LANES) - max), LANES);

  tile->max = max[0];
  i64 c = 0;
  for (; c + AT_ONCE * LANES <= head_size; c += AT_ONCE * LANES) {
    floats sums[AT_ONCE] = {0};
    for (i64 j = 0; j < count; j++)
      for (int i = 0; i < AT_ONCE; i++) {
        if (head_size - (c + i * LANES) < LANES) __builtin_unreachable();  // so no load is cut short
        sums[i] =
            multiply_add(read_from(format, values, j, c + i * LANES, head_size, next_keys), full(weights[j]), sums[i]);
      }
    for (int i = 0; i < AT_ONCE; i++) store(tile->acc + c + i * LANES, sums[i], LANES);
  }
  for (; c < head_size; c += LANES) {
    floats sums = {0};
    for (i64 j = 0; j < count; j++)
      sums = multiply_add(read_from(format, values, j, c, head_size, next_keys), full(weights[j]), sums);
    store(tile->acc + c, sums, head_size - c);
  }
  float sum = 0;
  for (i64 j = 0; j < count; j++) sum += weights[j];
  tile->sum = sum;
}

// Where the sequences' slots are. Without a page table, a sequence is the row of that number.
typedef struct {
  const i64 *page_table;
  i64 n_pages, n_rows, row_length;
} Pages;

// The byte at which each of `count` slots starts, from position `start` on, in a buffer that is laid out as keys are.
// There is room for KEYS of them, and the last is repeated to fill it.
INLINE void find_slots(i64 *slots, Pages pages, i64 sequence, i64 group, i64 start, i64 count, i64 row_bytes,
                       i64 slot_size) {
  i64 page = start / pages.row_length, offset = start % pages.row_length;
  for (i64 j = 0; j < count; j++) {
    i64 row = pages.page_table ? pages.page_table[sequence * pages.n_pages + page] : sequence;
    row = MIN(MAX(row, 0), pages.n_rows - 1);  // never go outside the cache
    slots[j] = row * row_bytes + (group * pages.row_length + offset) * slot_size;
    if (++offset == pages.row_length) page++, offset = 0;
  }
  for (i64 j = count; j < KEYS; j++) slots[j] = slots[count - 1];
}

// What `spans.Received` asks for. The first pass has saved the scores, so a weight costs only exp(score - lse).
typedef struct {
  char *totals;  // laid out as keys are, with one float a slot
  i64 row_bytes, first_query;
  float *scores;  // (N, n_head, capacity)
  float *lse;     // (N, n_head): the log of each softmax's denominator
  i64 capacity;
} Received;

// Add the weights that a group's keys got from one sequence's `n_queries` queries, which begin with query n.
static void add_received(Received received, Pages pages, i64 sequence, i64 length, const i64 *input_pos, i64 n,
                         i64 n_queries, i64 n_head, i64 group, i64 group_size) {
  i64 earliest = input_pos[n], latest = input_pos[n];
  for (i64 query = n; query < n + n_queries; query++) {
    earliest = MIN(earliest, input_pos[query]);
    latest = MAX(latest, input_pos[query]);
  }
  if (latest < received.first_query) return;
  i64 n_old = earliest > received.first_query ? earliest : 0;  // the first query that counts starts the sums anew
  length = MIN(length, latest + 1);

  for (i64 start = 0; start < length; start += LANES) {
    floats sums = {0};
    for (i64 query = n; query < n + n_queries; query++) {
      i64 n_seen = MIN(input_pos[query] + 1, length) - start;
      if (input_pos[query] < received.first_query || n_seen <= 0) continue;
      floats weights = {0};
      i64 first_head = query * n_head + group * group_size;
      for (i64 head = first_head; head < first_head + group_size; head++)
        weights += exp_lanes(load(received.scores + head * received.capacity + start, n_seen) - received.lse[head]);
      sums += load((const float *)&weights, n_seen);  // this drops the lanes past the query's last key
    }

    i64 slots[KEYS], count = MIN(LANES, length - start);
    find_slots(slots, pages, sequence, group, start, count, received.row_bytes, sizeof(float));
    for (i64 j = 0; j < count; j++) {
      float *total = (float *)(received.totals + slots[j]);
      *total = start + j < n_old ? *total + sums[j] : sums[j];
    }
  }
}

// What all the queries of a call share. `decode_attention` explains the fields.
typedef struct {
  const float *q;
  const char *k, *v;
  i64 row_bytes, n_head, group_size, head_size;
  Pages pages;
  float scale;
  const Mods *mods;
  float *scores;  // as in `Received`, or NULL
  i64 capacity;
} Call;

// The keys from `start` to `end`, for query n's heads in one group.
typedef struct {
  i64 n, sequence, position, group, start, end;
} Task;

// Tile t's softmaxes go to parts + t * parts_stride. With no `parts`, they are folded into `states` at once.
INLINE void attend_to_tiles(i64 format, Call call, Task task, float *states, float *parts, i64 parts_stride) {
  i64 n = task.n, sequence = task.sequence, position = task.position, group = task.group;
  i64 start = task.start, end = task.end;
  i64 head_size = call.head_size, group_size = call.group_size, first_head = n * call.n_head + group * group_size;
  i64 slot_size = slot_bytes(format, head_size), slots[2][KEYS];
  floats ALIGNED scores[group_size][KEY_VECTORS];
  float own[2 + head_size];
  find_slots(slots[0], call.pages, sequence, group, start, MIN(next_tile(start), end) - start, call.row_bytes,
             slot_size);
  for (i64 t = 0; start < end; start = next_tile(start), t++) {
    i64 next = next_tile(start), count = MIN(next, end) - start, *now = slots[t % 2], *later = now;
    if (next < end) {
      later = slots[1 - t % 2];
      find_slots(later, call.pages, sequence, group, next, MIN(KEYS, end - next), call.row_bytes, slot_size);
    }
    int32_t kept[KEYS], is_wanted = !HAS_MASK_MOD;
    for (i64 h = group * group_size; h < (group + 1) * group_size && !is_wanted; h++)
      is_wanted = find_kept(kept, call.mods, (At){sequence, h, position, start}, count);

    Slots keys = {call.k, now, count}, values = {call.v, now, count}, next_keys = {call.k, later};
    if (is_wanted)
      score_tile(format, scores, call.q + first_head * head_size, group_size, keys, values, head_size, call.scale);
    for (i64 i = 0, head = first_head; i < group_size; i++, head++) {
      Softmax *tile = parts ? softmax_at(parts + t * parts_stride, head, head_size) : (Softmax *)own;
      At at = {sequence, head - n * call.n_head, position, start};
      float *saved = call.scores ? call.scores + head * call.capacity + start : NULL;
      if (is_wanted) attend(format, tile, (float *)scores[i], values, next_keys, head_size, call.mods, at, saved);
      else start_softmax(tile, NULL, head_size);  // so these keys are never read
      if (!parts) fold_tile(softmax_at(states, head, head_size), tile, head_size);
    }
  }
}

// The keys that a query sees, and their tiles. Only these are shared out, so the size of the cache costs nothing.
typedef struct {
  i64 start, end, first_tile, n_tiles;
} Seen;

INLINE Seen seen_from(i64 position, i64 length, i64 window) {
  i64 start = window ? MAX(position - window + 1, 0) : 0, end = MIN(position + 1, length);
  return (Seen){start, end, start / KEYS, end > start ? (end - 1) / KEYS - start / KEYS + 1 : 0};
}

// q and y are (N, n_head, head_size). k and v are (n_rows, n_groups, row_length) slots in a format of cache.h,
// and their rows start `row_bytes` apart. No sequence has more than `capacity` keys.
// Query n belongs to sequence sequences[n], and a sequence's queries lie side by side.
// `states` has room for (N, n_head) softmaxes. If n_splits is over 1, `parts` has that for each tile that a query sees.
// A window of 0 is none. `sinks` is (n_head,), or NULL.
// `totals` and the four that follow it are as in `Received`. If it is NULL, nothing is added up.
void decode_attention(const float *q, const char *k, const char *v, i64 format, i64 row_bytes, float *y, float *states,
                      float *parts, const i64 *sequences, const i64 *input_pos, const i64 *input_pos_maxp1,
                      const i64 *page_table, i64 n_pages, i64 N, i64 n_head, i64 n_groups, i64 head_size, i64 n_rows,
                      i64 row_length, i64 capacity, i64 n_splits, double scale, i64 window, const float *sinks,
                      const Mods *mods, char *totals, i64 totals_row_bytes, i64 first_query, float *scores, float *lse,
                      i64 threads) {
  i64 group_size = n_head / n_groups, parts_stride = N * n_head * (2 + head_size);
  Pages pages = {page_table, n_pages, n_rows, row_length};
  for (i64 head = 0; head < N * n_head; head++)
    start_softmax(softmax_at(states, head, head_size), sinks ? sinks + head % n_head : NULL, head_size);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(3) schedule(UNEVEN)
    for (i64 n = 0; n < N; n++)
      for (i64 group = 0; group < n_groups; group++)
        for (i64 split = 0; split < n_splits; split++) {
          i64 sequence = sequences[n], position = input_pos[n];
          Seen seen = seen_from(position, MIN(input_pos_maxp1[sequence], capacity), window);
          i64 from = seen.n_tiles * split / n_splits, to = seen.n_tiles * (split + 1) / n_splits;
          if (from == to) continue;
          i64 start = MAX(seen.start, (seen.first_tile + from) * KEYS),
              end = MIN(seen.end, (seen.first_tile + to) * KEYS);
          float *own = parts ? parts + from * parts_stride : NULL,
                *saved = totals && position >= first_query ? scores : NULL;
          Call call = {q, k, v, row_bytes, n_head, group_size, head_size, pages, scale, mods, saved, capacity};
          Task task = {n, sequence, position, group, start, end};
          // With its format a constant, each of these is compiled to loops that test for none.
          if (format == FP32) attend_to_tiles(FP32, call, task, states, own, parts_stride);
          if (format == BF16) attend_to_tiles(BF16, call, task, states, own, parts_stride);
          if (format == FP16) attend_to_tiles(FP16, call, task, states, own, parts_stride);
          if (format == INT8) attend_to_tiles(INT8, call, task, states, own, parts_stride);
        }

#pragma omp for
    for (i64 head = 0; head < N * n_head; head++) {
      i64 n = head / n_head;
      Seen seen = seen_from(input_pos[n], MIN(input_pos_maxp1[sequences[n]], capacity), window);
      Softmax *state = softmax_at(states, head, head_size);
      for (i64 t = 0; t < seen.n_tiles && parts; t++)
        fold_tile(state, softmax_at(parts + t * parts_stride, head, head_size), head_size);
      floats share = reciprocal(full(state->sum));
      for (i64 c = 0; c < head_size; c += LANES)
        store(y + head * head_size + c, load(state->acc + c, head_size - c) * share, head_size - c);
      if (totals) lse[head] = state->max + logf(state->sum);
    }

    if (totals) {
      Received received = {totals, totals_row_bytes, first_query, scores, lse, capacity};
#pragma omp for collapse(2) schedule(UNEVEN)
      for (i64 n = 0; n < N; n++)
        for (i64 group = 0; group < n_groups; group++) {
          // A sequence's first query does the work for all of them, so that each total has one writer.
          i64 sequence = sequences[n], n_queries = 1;
          if (n > 0 && sequences[n - 1] == sequence) continue;
          while (n + n_queries < N && sequences[n + n_queries] == sequence) n_queries++;
          i64 length = MIN(input_pos_maxp1[sequence], capacity);
          add_received(received, pages, sequence, length, input_pos, n, n_queries, n_head, group, group_size);
        }
    }
  }
}
