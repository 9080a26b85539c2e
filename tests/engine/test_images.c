/* Images in requests: where the chat format puts them, the prefix cache, and sharing the engine. This program
 * has its own backend_open_cuda(), which opens a lazy device with memory of its own. */
#include <png.h>

#include "engine/prefix_fixture.h"
#include "support/lazy_backend.h"

enum { CELL = 28, MOST_FILE_BYTES = 1 << 18, CONTEXT = 512 };

static sluice_error err;

static void plenty_of_memory(device_context *dev, uint64_t *free_bytes, uint64_t *total_bytes) {
    (void)dev;
    *free_bytes = *total_bytes = 8 * GIB;
}

sluice_status backend_open_cuda(backend **out, sluice_error *e) {
    (void)e;
    static device_calls calls;
    *out = lazy_backend_open(0);
    calls = *(*out)->device->call;
    calls.memory = plenty_of_memory;
    (*out)->device->call = &calls;
    return SLUICE_OK;
}

/* ---- Files */

static test_path write_tower(const char *name, const char *like, uint64_t seed) {
    const test_path path = scratch_path(name);
    const sluice_synth_options options = {
        .size = sizeof options, .like = like, .layers = 1, .threads = 1, .seed = seed};
    ASSERT_OK(sluice_synth(path.text, &options, &err));
    return path;
}

static sluice_model *open_model(test_path path, const char *tower) {
    sluice_model *model;
    const sluice_model_options options = {.size = sizeof options, .vision_path = tower};
    ASSERT_OK(sluice_model_open_with(&model, path.text, &options, &err));
    return model;
}

static rig open_seeing(test_path path, uint64_t tower_seed, sluice_engine_options options) {
    rig r = {.model = open_model(path, write_tower("tower.gguf", "vision-tiny", tower_seed).text)};
    options.size = sizeof options;
    options.context = options.context ? options.context : CONTEXT;
    options.device = options.device ? options.device : SLUICE_DEVICE_CPU;
    options.threads = 1;
    ASSERT_OK(sluice_engine_open(&r.engine, r.model, &options, &err));
    return r;
}

typedef struct {
    char bytes[MOST_FILE_BYTES];
    size_t size;
} png_file;

/* Noise, 4 cells wide. The file lasts until its `number` is used again. */
static sluice_image noise(int number, int tokens) {
    static png_file files[4];
    static uint8_t pixels[64 * CELL * CELL * 3];
    uint64_t seed = (uint64_t)number;
    for (size_t i = 0; i < sizeof pixels; i++) pixels[i] = (uint8_t)random_below(&seed, 256);
    png_image image = {.version = PNG_IMAGE_VERSION,
                       .width = 4 * CELL,
                       .height = tokens / 4 * CELL,
                       .format = PNG_FORMAT_RGB};
    png_file *file = &files[number];
    file->size = sizeof file->bytes;
    ck_assert(png_image_write_to_memory(&image, file->bytes, &file->size, 0, pixels, 0, NULL));
    return (sluice_image){.file = {file->bytes, file->size}};
}

/* ---- Conversations */

static sluice_message *show(conversation *c, sluice_role role, const char *text, const sluice_image *images,
                            size_t count) {
    sluice_message *m = say(c, role, text);
    m->images = images;
    m->image_count = count;
    return m;
}

static sluice_status try_render(sluice_prompt **prompt, const sluice_model *model, const conversation *c) {
    const sluice_chat chat = {.size = sizeof chat, .messages = c->message, .message_count = c->count};
    return sluice_prompt_from_chat(prompt, model, &chat, &err);
}

static void submit_chat(rig r, record *heard, const conversation *c, int max_tokens) {
    sluice_prompt *prompt;
    ASSERT_OK(try_render(&prompt, r.model, c));
    submit_prompt(r, heard, prompt, max_tokens);
    sluice_prompt_free(prompt);
}

static void submit_images(rig r, record *heard, const sluice_image *images, size_t count, int max_tokens) {
    conversation c = {0};
    show(&c, SLUICE_ROLE_USER, "what is this?", images, count);
    submit_chat(r, heard, &c, max_tokens);
}

static record ask_about(rig r, const sluice_image *images, size_t count) {
    record heard = {0};
    submit_images(r, &heard, images, count, REPLY_TOKENS);
    run_to_the_end(r);
    return heard;
}

/* With each run of placeholders as its length. */
static void spell(const sluice_prompt *prompt, char text[MOST_TEXT]) {
    const int32_t *ids = sluice_prompt_tokens(prompt), placeholder = prompt->file->chat.image_token;
    for (size_t i = 0, run = 0; i < sluice_prompt_length(prompt); i++) {
        const sluice_text token = sluice_model_token(prompt->file, ids[i]);
        if (ids[i] != placeholder && run > 0) text += sprintf(text, "%zu", run);
        run = ids[i] == placeholder ? run + 1 : 0;
        if (run == 0) text += sprintf(text, "%.*s", (int)token.size, token.data);
    }
}

START_TEST(images_are_rendered_in_place_and_their_tags_in_text_stay_text) {
    sluice_model *model = open_model(write_tiny(FLASH), write_tower("tower.gguf", "vision-tiny", 0).text);
    sluice_image images[] = {noise(0, 16), noise(1, 20), noise(2, 24), noise(3, 28)};
    images[1].offset = 1;
    conversation c = {0};
    show(&c, SLUICE_ROLE_USER, "a<|image|>", images, 2);
    sluice_message *caller = say(&c, SLUICE_ROLE_ASSISTANT, "");
    caller->calls = (const sluice_call[]){{"1", "f", NULL}, {"2", "g", NULL}};
    caller->call_count = 2;
    show(&c, SLUICE_ROLE_TOOL, "G", &images[2], 1)->call_id = "2";
    show(&c, SLUICE_ROLE_TOOL, "F", &images[3], 1)->call_id = "1";
    sluice_prompt *prompt;
    ASSERT_OK(try_render(&prompt, model, &c));
    char text[MOST_TEXT];
    spell(prompt, text);
#define IMAGE(tokens) "<|begin_of_image|>" #tokens "<|end_of_image|>"
    ck_assert_ptr_nonnull(strstr(text, "<|user|>" IMAGE(16) "a" IMAGE(20) "<|image|><|assistant|>"));
    ck_assert_ptr_nonnull(
        strstr(text, "<tool_response>" IMAGE(28) "F</tool_response><tool_response>" IMAGE(24) "G<"));
    const prompt_image *third = &prompt->images->image[2];
    ck_assert(third->placed.number == 4 && span_equal(third->placed.file, images[3].file));
    sluice_prompt_free(prompt);

    sluice_image_info info = {.size = sizeof info};
    ASSERT_OK(sluice_image_check(model, images[1].file, &info, &err));
    ck_assert(info.width == 4 * CELL && info.height == 5 * CELL && info.tokens == 22);
    images[1].offset = 11;
    ASSERT_FAILS(try_render(&prompt, model, &c), SLUICE_E_ARGUMENT, "message 0: an image has the offset 11");
    images[1].offset = 0;
    images[2].file.size /= 2;
    ASSERT_FAILS(try_render(&prompt, model, &c), SLUICE_E_FORMAT, "image 3: ");
    sluice_model_close(model);

    ASSERT_OK(sluice_model_open(&model, write_tiny(FLASH).text, &err));
    ASSERT_FAILS(try_render(&prompt, model, &c), SLUICE_E_UNSUPPORTED,
                 "image 1: this model has no vision file");
    sluice_model_close(model);
}
END_TEST

START_TEST(a_vision_file_beside_the_model_is_found_if_it_suits) {
    const test_path path = write_tiny(FLASH), wrong = write_tower("mmproj-a.gguf", "vision-demo", 0);
    sluice_model *model = open_model(path, NULL);
    ck_assert(!model->info.vision &&
              strstr(model->info.vision_warning, "width 128, and this model takes 256"));
    sluice_model_close(model);
    sluice_model_options options = {.size = sizeof options, .vision_path = wrong.text};
    ASSERT_FAILS(sluice_model_open_with(&model, path.text, &options, &err), SLUICE_E_UNSUPPORTED,
                 "another model");

    const test_path right = write_tower("x-Vision-Encoder.gguf", "vision-tiny", 0);
    model = open_model(path, NULL);
    ck_assert_str_eq(model->info.vision->path, right.text);
    ck_assert(!model->info.vision_warning && model->info.vision->max_image_tokens == 64);
    sluice_model_close(model);
    options = (sluice_model_options){.size = sizeof options, .no_vision = true};
    ASSERT_OK(sluice_model_open_with(&model, path.text, &options, &err));
    ck_assert_ptr_null(model->info.vision);
    sluice_model_close(model);
    unlink(wrong.text);
    unlink(right.text);
}
END_TEST

/* ---- The prefix cache. GLM-5.2's kind of model stands for one whose cache can be cut anywhere. */

START_TEST(the_cache_knows_an_image_by_its_content) {
    const test_path path = write_tiny(_i);
    const rig cached = open_seeing(path, 0, (sluice_engine_options){.prefix_cache = true}),
              plain = open_seeing(path, 0, (sluice_engine_options){0});
    const sluice_image images[] = {noise(0, 16), noise(1, 16)};
    const record first = ask_about(cached, &images[0], 1), other = ask_about(cached, &images[1], 1),
                 expected = ask_about(plain, &images[1], 1);
    ck_assert(same_bits(&other, &expected) && !same_bits(&first, &other));
    ck_assert(first.result.encoded_images == 1 && other.result.encoded_images == 1);

    conversation c = {0};
    show(&c, SLUICE_ROLE_USER, "what is this?", &images[0], 1);
    say(&c, SLUICE_ROLE_ASSISTANT, "noise");
    show(&c, SLUICE_ROLE_TOOL, "", &images[1], 1);
    const record next = ask_chat(cached, &c), whole = ask_chat(plain, &c);
    ck_assert(same_bits(&next, &whole) && next.cached >= first.result.prompt_tokens - 1);
    ck_assert(next.result.encoded_images == 1 && whole.result.encoded_images == 2);
    rig_close(cached);
    rig_close(plain);
}
END_TEST

START_TEST(a_few_equal_keys_do_not_make_two_images_the_same) {
    const rig r = open_seeing(write_tiny(GLM_5_2), 0, (sluice_engine_options){.prefix_cache = true});
    const sluice_image image = noise(0, 16);
    const record first = ask_about(r, &image, 1);
    for (int equal = SHA256_WORDS - 1; equal <= SHA256_WORDS; equal++) {
        const prefix_cache *cache = r.engine->prefixes.cache;
        int start = 0;
        while (cache->entry[0].tokens[start] >= 0) start++;
        for (int i = 0; i < cache->count; i++) cache->entry[i].tokens[start + equal] = -1;
        const record again = ask_about(r, &image, 1);
        ck_assert_int_eq(again.cached, equal < SHA256_WORDS ? start : start + equal);
        ck_assert(same_bits(&first, &again));
    }
    rig_close(r);
}
END_TEST

START_TEST(a_stored_image_is_reused_only_with_the_same_tower) {
    const test_path path = write_tiny(FLASH), folder = scratch_path("cache");
    const sluice_image image = noise(0, 16);
    record heard[3];
    for (int run = 0; run < 3; run++) {
        const rig r = open_seeing(path, run / 2, (sluice_engine_options){.cache_dir = folder.text});
        heard[run] = ask_about(r, &image, 1);
        ck_assert_int_eq(heard[run].result.encoded_images, run != 1);
        rig_close(r);
    }
    ck_assert(same_bits(&heard[0], &heard[1]) && !same_bits(&heard[0], &heard[2]));
}
END_TEST

/* ---- Sharing the engine */

static const sluice_engine_options PLACEMENTS[] = {{.device = SLUICE_DEVICE_CPU},
                                                   {.device = SLUICE_DEVICE_CUDA},
                                                   {.device = SLUICE_DEVICE_CUDA,
                                                    .streaming = SLUICE_STREAMING_ALWAYS,
                                                    .cpu_experts = SLUICE_CPU_EXPERTS_OFF}};

/* Whatever can pause then does so as often as it can. */
static rig open_shared(int placement) {
    sluice_engine_options options = PLACEMENTS[placement];
    options.parallel = 3;
    options.draft = 2;
    const rig r = open_seeing(write_tiny(FLASH), 0, options);
    ck_assert_int_eq(r.engine->info.plan->vision_in_ram, options.streaming == SLUICE_STREAMING_ALWAYS);
    r.engine->scheduler.shared_slice_seconds = r.engine->scheduler.lone_slice_seconds = 0;
    return r;
}

static void step_into_tower(rig r) {
    while (r.engine->encoder.state != ENCODER_IN_TOWER) ck_assert(sluice_engine_step(r.engine));
}

START_TEST(replies_go_on_while_images_are_encoded_and_nothing_changes) {
    const rig r = open_shared(_i);
    const sluice_image images[] = {noise(0, 20), noise(1, 16), noise(2, 40)}; /* more than the buffer holds */
    const token_run text = random_run(5, 1);
    record alone[] = {ask(r, &text), ask_about(r, images, 3), ask_about(r, &images[1], 1)}, together[3] = {0};
    ck_assert(alone[1].result.encoded_images == 3 && alone[1].result.image_seconds > 0);

    /* The reply starts once the tower has, so that it need not outlast the decoding of a file. */
    const token_run one_token = random_run(1, 2);
    record meanwhile = {0};
    submit_images(r, &together[1], images, 3, REPLY_TOKENS);
    step_into_tower(r);
    submit_run(r, &meanwhile, &one_token, 3);
    submit_images(r, &together[2], &images[1], 1, REPLY_TOKENS);
    while (meanwhile.count == 0) sluice_engine_step(r.engine);
    ck_assert_int_eq(r.engine->encoder.state, ENCODER_IN_TOWER);
    submit_run(r, &together[0], &text, REPLY_TOKENS);
    run_to_the_end(r);
    for (int i = 0; i < 3; i++) ck_assert(same_bits(&alone[i], &together[i]));
    rig_close(r);
}
END_TEST

START_TEST(where_the_tower_lies_changes_no_bit) {
    const sluice_image image = noise(0, 20);
    record heard[2];
    for (int i = 0; i < 2; i++) {
        const rig r = open_shared(1 + i);
        heard[i] = ask_about(r, &image, 1);
        rig_close(r);
    }
    ck_assert(same_bits(&heard[0], &heard[1]));
}
END_TEST

START_TEST(an_image_can_be_cancelled_or_damaged_at_no_cost_to_others) {
    const rig r = open_shared(2);
    const sluice_image images[] = {noise(0, 16), noise(1, 16)};
    const record expected = ask_about(r, images, 1);
    for (int in_tower = 0; in_tower < 2; in_tower++) {
        record cancelled = {0}, other = {0};
        submit_images(r, &cancelled, &images[1], 1, REPLY_TOKENS);
        const uint64_t id = r.engine->scheduler.last_id;
        submit_images(r, &other, images, 1, REPLY_TOKENS);
        sluice_engine_step(r.engine);
        if (in_tower) step_into_tower(r);
        sluice_cancel(r.engine, id);
        run_to_the_end(r);
        ck_assert(cancelled.result.error.status == SLUICE_E_CANCELLED && same_bits(&other, &expected));
    }

    ((char *)images[1].file.data)[1000] ^= 1;
    const record damaged = ask_about(r, images, 2), after = ask_about(r, images, 1);
    ck_assert(damaged.result.error.status == SLUICE_E_FORMAT && damaged.result.bad_image == 2);
    ck_assert(same_bits(&after, &expected));

    record at_close = {0};
    submit_images(r, &at_close, images, 1, REPLY_TOKENS);
    sluice_engine_step(r.engine);
    rig_close(r);
    ck_assert_int_eq(at_close.result.error.status, SLUICE_E_CANCELLED);
}
END_TEST

START_TEST(a_preempted_request_encodes_its_image_again) {
    const rig r = open_seeing(write_tiny(FLASH), 0, (sluice_engine_options){0});
    const sluice_image image = noise(0, 16);
    const record expected = ask_about(r, &image, 1);
    record heard = {0};
    submit_images(r, &heard, &image, 1, REPLY_TOKENS);
    while (heard.count == 0) sluice_engine_step(r.engine);
    request *running = r.engine->scheduler.running[0];
    request_preempt(running);
    request_start(running, &r.engine->sequences[0], &r.engine->prefixes);
    run_to_the_end(r);
    ck_assert(same_bits(&heard, &expected) && heard.result.encoded_images == 2);
    rig_close(r);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("images");
    TCase *cases = tcase_create("images");
    tcase_set_timeout(cases, 120);
    tcase_add_test(cases, images_are_rendered_in_place_and_their_tags_in_text_stay_text);
    tcase_add_test(cases, a_vision_file_beside_the_model_is_found_if_it_suits);
    tcase_add_loop_test(cases, the_cache_knows_an_image_by_its_content, 0, FAMILIES);
    tcase_add_test(cases, a_few_equal_keys_do_not_make_two_images_the_same);
    tcase_add_test(cases, a_stored_image_is_reused_only_with_the_same_tower);
    tcase_add_loop_test(cases, replies_go_on_while_images_are_encoded_and_nothing_changes, 0,
                        COUNT_OF(PLACEMENTS));
    tcase_add_test(cases, where_the_tower_lies_changes_no_bit);
    tcase_add_test(cases, an_image_can_be_cancelled_or_damaged_at_no_cost_to_others);
    tcase_add_test(cases, a_preempted_request_encodes_its_image_again);
    suite_add_tcase(suite, cases);
    return suite;
}
