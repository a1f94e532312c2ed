/* tensorferry convert. The flags are checked here, and the Python package does the work. */
#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "checkpoints/python.h"
#include "common/commands.h"
#include "common/complain.h"
#include "common/flags.h"

typedef struct choices {
    const char *dtype;
    uint64_t max_shard_size;
    bool skip_unsupported;
} choices;

static const char *set_dtype(const flag *self, void *field, const char *text)
{
    (void)self;
    static const char *const spellings[][4] = {{"bfloat16", "bf16", "bf16", "bf16"},
                                               {"float16", "f16", "fp16", "half"},
                                               {"float32", "f32", "fp32", "float"},
                                               {"float64", "f64", "fp64", "double"}};
    text += strncasecmp(text, "torch.", 6) == 0 ? 6 : 0;
    for (size_t row = 0; row < sizeof spellings / sizeof *spellings; row++) {
        for (size_t i = 0; i < sizeof *spellings / sizeof **spellings; i++) {
            if (strcasecmp(text, spellings[row][i]) == 0) {
                *(const char **)field = spellings[row][0];
                return NULL;
            }
        }
    }
    return "expected bfloat16, float16, float32 or float64";
}

static const flag convert_flags[] = {
    {"dtype", "NAME", "cast floating-point tensors to bfloat16, float16, float32 or float64",
     set_dtype, offsetof(choices, dtype), 0},
    {"max-shard-size", "SIZE", "write a folder of shards, each with this much data at most",
     flag_set_size, offsetof(choices, max_shard_size), (uint64_t)1 << 50},
    {"skip-unsupported", NULL, "name and leave out what safetensors can't hold, rather than stop",
     flag_set_bool, offsetof(choices, skip_unsupported), 0},
    {0},
};

int convert_main(int argc, char **argv)
{
    choices chosen = {0};
    const command_syntax syntax = {
        "convert", "SOURCE DESTINATION",
        "Turn a checkpoint into safetensors, in bounded memory and without running its pickles.\n"
        "SOURCE is a file from torch.save, a distributed checkpoint's folder, a safetensors file,\n"
        "a shard index, or a model's folder. DESTINATION is a file or a folder.\n"
        "It needs the Python package, but not torch.\n",
        (const flag_group[]){{"Output", convert_flags, &chosen}, {0}}};
    command_line line;
    const int status = flags_parse(&syntax, argc, argv, &line);
    if (status != STATUS_OK || line.helped)
        return status;
    if (line.operand_count != 2)
        return complain(
            STATUS_USAGE,
            "convert needs a SOURCE and a DESTINATION; see 'tensorferry convert --help'");

    char size[24];
    snprintf(size, sizeof size, "%" PRIu64, chosen.max_shard_size);
    const char *words[8] = {"convert"}, **next = words + 1;
    if (chosen.dtype) {
        *next++ = "--dtype";
        *next++ = chosen.dtype;
    }
    if (chosen.max_shard_size) {
        *next++ = "--max-shard-size";
        *next++ = size;
    }
    if (chosen.skip_unsupported)
        *next++ = "--skip-unsupported";
    *next = "--";
    return python_take_over("convert", words, line.operands, line.operand_count);
}
