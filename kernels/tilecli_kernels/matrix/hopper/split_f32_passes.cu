// Surveys a factor's lines in a first pass, and writes their slices in a second. The bf16 split reuses the survey.
//
// A complex row becomes a real one of twice the length. The right factor's becomes two, (re, -im) and (im, re), so
// that a real product of the two gives the complex one.

// A thread block takes `run` tiles that lie side by side. `line` and `plane` are the strides of the slices.
typedef struct { Matrix m; Survey survey; i64 line, plane; i32 surveying, doubled, run, unused; } Arguments;

#define SIDE 64
#define WIDTH (SIDE / PARTS)
#define LINE (WIDTH + 1)

DEVICE void write_slices(GLOBAL u8* planes, i64 at, i64 plane, const f32* values) {
    f32 rest[8], slice[8];
    UNROLL for (int n = 0; n < 8; n++) rest[n] = values[n];
    UNROLL for (int index = 0; index < SLICES; index++) {
        UNROLL for (int n = 0; n < 8; n++) {
            slice[n] = index < SLICES - 1 ? nearest_slice(rest[n]) : rest[n];
            // The second f16 slice is scaled up, out of the subnormals.
            rest[n] = (rest[n] - slice[n]) * (SLICES == 2 ? 2048.0f : 1.0f);
        }
        store_slice(planes, at + index * plane, slice);
    }
}

DEVICE void split_tile(
    LOCAL const Number* tile, GLOBAL const Line* lines, GLOBAL u8* planes, i64 corner, int rows, const Arguments p
) {
    const int first = THREAD % 8 * 8;
    UNROLL for (int row = THREAD / 8; row < SIDE; row += THREADS / 8) {
        if (row >= rows) break;
        const f32 scale = power_of_two(-exponent_of(lines[row].peak, SLICES));
        f32 values[8];
        UNROLL for (int n = 0; n < 8; n++) values[n] = ((LOCAL const f32*)(tile + row * LINE))[first + n] * scale;
        const i64 at = corner + row * (1 + p.doubled) * p.line + first;
        if (PARTS == 2 && p.doubled) {
            f32 swapped[8];
            UNROLL for (int n = 0; n < 8; n++) swapped[n] = values[n ^ 1];
            write_slices(planes, at + p.line, p.plane, swapped);
            UNROLL for (int n = 1; n < 8; n += 2) values[n] = -values[n];
        }
        write_slices(planes, at, p.plane, values);
    }
}

// Adds SIDE reals, of which the first is term `k`, to what is known of their line.
DEVICE void survey_reals(Line* found, LOCAL const f32* reals, int k) {
    int first = SIDE, end = 0;
    UNROLL for (int n = 0; n < SIDE; n++) {
        const u32 bits = as_uint(fabs(reals[n]));
        found->peak = max(found->peak, bits), found->least = max(found->least, 0 - bits);
        if (bits) first = min(first, n), end = n + 1;
    }
    if (end) found->band.from_end = max(found->band.from_end, (u32)(FAR - k - first)), found->band.end = k + end;
}

// Draws the conclusions from a line's finished survey.
DEVICE void conclude(GLOBAL Line* line, GLOBAL Band* band, GLOBAL Control* control, GLOBAL u8* status) {
    if (!line->peak) return;
    const int first = first_term(line->band), end = line->band.end;
    const f32 least = as_float(0 - line->least);
    const bool in_f16 = least * power_of_two(-exponent_of(line->peak, 2)) < 0x1p-13f;
    const bool in_bf16 = least * power_of_two(-exponent_of(line->peak, 3)) < 0x1p-100f;
    line->lossy = (u32)in_f16 << 2 | (u32)in_bf16 << 3;
    line->selects = first / PARTS == (end - 1) / PARTS;
    widen(band, first, end);
    if (in_f16) control->lossy = 1;
    if (line->peak >= 0x7f800000) control->not_finite = 1, *status = 1;
}

KERNEL(BOUNDS) void split_f32(
    GLOBAL const u8* base, GLOBAL u8* planes, GLOBAL u8* workspace, GLOBAL u8* status, const Arguments p
) {
    SHARED Number tile[SIDE * LINE];
    GLOBAL Control* const control = (GLOBAL Control*)workspace;
    if (SLICES == 3 && !control->marked) return;
    const u32 strips = (p.m.columns + p.run * WIDTH - 1) / (p.run * WIDTH), blocks = (p.m.rows + SIDE - 1) / SIDE;
    const u32 block_id = GROUP, index = block_id / strips / blocks;
    const int first = block_id % strips * p.run * WIDTH, top = block_id / strips % blocks * SIDE;
    // The product uses a triangle's tiles up to the one on the diagonal.
    const int end = min(first + p.run * WIDTH, min(p.m.columns, p.m.reach <= 0 ? top + SIDE : FAR));
    const Matrix m = in_batch(p.m, index);
    const i64 top_line = index * p.survey.count + top;
    GLOBAL Line* const lines = (GLOBAL Line*)(workspace + p.survey.lines) + top_line;
    const bool has_line = SLICES == 2 && THREAD < SIDE && top + THREAD < m.rows;
    LOCAL const f32* const reals = (LOCAL const f32*)(tile + THREAD % SIDE * LINE);

    Line found = {0, 0, 0, 0, 0, 0, {0, 0}};
    ROLLED for (int left = first; left < end; left += WIDTH) {
        Number held[SIDE * WIDTH / THREADS];
        fetch(held, SIDE, WIDTH, PORT_A, base, m, top, left);
        BARRIER();
        stash(held, SIDE, WIDTH, m, tile, LINE);
        BARRIER();
        if (SLICES == 2 && p.surveying) {
            if (has_line) survey_reals(&found, reals, left * PARTS);
        } else {
            const i64 corner = SLICES * index * p.plane + (i64)top * (1 + p.doubled) * p.line + left * PARTS;
            split_tile(tile, lines, planes, corner, m.rows - top, p);
            if (has_line) {
                const f32 scale = power_of_two(-exponent_of(lines[THREAD].peak, 2));
                f32 norm = 0;
                UNROLL for (int n = 0; n < SIDE; n++) norm = fma(fabs(reals[n]), scale, norm);
                found.norm += (u32)(fmin(norm, 0x1p22f) / NORM_UNIT) + (norm > 0);
            }
        }
    }
    if (!has_line) return;
    GLOBAL Line* const line = lines + THREAD;
    if (found.peak) {
        atomic_max(&line->peak, found.peak), atomic_max(&line->least, found.least);
        widen(&line->band, first_term(found.band), found.band.end);
    }
    if (found.norm) atomic_add(&line->norm, found.norm);
    if (!p.surveying && first == 0) {
        conclude(line, (GLOBAL Band*)(workspace + p.survey.bands) + top_line / BAND_LINES, control, status);
    }
}
