/* The shape of an object. Members that some schema names are declared, and come in the order in which they
 * are first named. All other keys come after those, and share one rule for their values. */
#include <stdio.h>

#include "base/arith.h"
#include "base/utf8.h"
#include "text/grammar/compiler.h"

static const rule no_value = {.nesting = IMPOSSIBLE};

typedef struct {
    compiler *c;
    builder *b;
    const conjunction *all;
    bool loose;

    interner names; /* of the declared members, with their terminators */
    LIST(bool) required;
    uint32_t required_count;

    /* What propertyNames asks of every key. */
    string_shape key;
    interner listed; /* the names that its enum or const allows */
    bool has_list;

    /* The one entry of patternProperties, if there is one. */
    const schema *pattern_owner;
    const dfa *pattern;
    json_object *pattern_value;
} object_draft;

/* ---- Keys */

static void read_pattern_properties(object_draft *o, const schema *s) {
    if (!schema_uses(o->b, s, KEY_PATTERN_PROPERTIES)) return;
    json_object_iter entry;
    json_object_object_foreachC(s->values[KEY_PATTERN_PROPERTIES], entry) {
        if (o->pattern_owner && o->pattern_owner->json == s->json && o->pattern_value == entry.val) continue;
        if (o->pattern_owner) builder_refuse(o->b, "only one pattern can be enforced for an object");
        o->pattern_owner = s;
        o->pattern = pattern_of(o->c, span_of(entry.key));
        o->pattern_value = entry.val;
    }
}

static void list_name(object_draft *o, json_object *name) {
    const span text = json_text(name);
    builder_spend(o->b, 4);
    if (text.data && strlen(text.data) == text.size)
        builder_intern(o->b, &o->listed, text.data, text.size + 1);
}

static void read_property_names(object_draft *o) {
    const uint32_t choices = KEY_BIT(KEY_ALL_OF) | KEY_BIT(KEY_ANY_OF) | KEY_BIT(KEY_ONE_OF);
    conjunction names;
    names.count = 0;
    /* A loose rule may allow too much, and so does without. */
    for (size_t i = 0; i < o->all->count && !o->loose; i++) {
        size_t next = names.count;
        conjunction_add_json(o->c, &names, o->all->at[i]->values[KEY_PROPERTY_NAMES]);
        for (; next < names.count; next++) {
            const schema *s = names.at[next];
            const int lists = o->has_list + !!(s->present & KEY_BIT(KEY_CONST)) + !!s->values[KEY_ENUM];
            if ((s->present & choices) || lists > 1) schema_refuse(o->b, o->all->at[i], "propertyNames");
            o->has_list = lists;
            list_name(o, s->values[KEY_CONST]);
            for (size_t k = 0; k < json_length(s->values[KEY_ENUM]); k++)
                list_name(o, json_object_array_get_idx(s->values[KEY_ENUM], k));
            conjunction_add_json(o->c, &names, s->target);
        }
    }
    o->key = gather_string(o->c, &names, o->loose);
    for (size_t i = 0; i < names.count; i++)
        if (!(names.at[i]->types & JSON_STRING)) o->key.min_length = o->key.max_length + 1;
}

static bool name_is_allowed(object_draft *o, span name) {
    if (o->has_list && !interner_has(o->b, &o->listed, name.data, name.size + 1)) return false;
    const bool constrained = o->key.pattern || o->key.min_length || o->key.max_length < ENDLESS;
    return !constrained || string_allows(o->b, &o->key, name);
}

/* The declared names, and all that hold a zero. */
static const dfa *taken_names(object_draft *o) {
    size_t size = sizeof "\\0|^([])$";
    for (size_t i = 0; i < o->names.keys.count; i++) size += sizeof "\\u{7f}" * o->names.keys.at[i].size;
    char *text = SCRATCH(o->b, char, size), *end = stpcpy(text, "\\0|^([]");
    for (size_t i = 0; i < o->names.keys.count; i++) {
        const span name = span_of(o->names.keys.at[i].data);
        builder_spend(o->b, 16 * name.size);
        *end++ = '|';
        for (size_t at = 0; at < name.size;)
            end += snprintf(end, (size_t)(text + size - end), "\\u{%x}", utf8_next(name, &at));
    }
    stpcpy(end, ")$");
    return pattern_of(o->c, span_of(text));
}

/* Sets the text of keys that are not declared. False if there can be none. */
static bool allow_other_keys(object_draft *o) {
    const dfa *pattern = dfa_intersect(o->b, o->key.pattern, o->pattern);
    /* A matcher refuses a declared name only at its end. That is no dead end while a key can always go on. */
    if (pattern != o->c->strings || o->key.max_length < ENDLESS)
        pattern = dfa_subtract(o->b, pattern, taken_names(o));
    return string_set_pattern(o->b, &o->key, pattern);
}

/* ---- Members */

static void declare(object_draft *o, span name, bool required) {
    builder_spend(o->b, 8);
    if (strlen(name.data) != name.size) builder_refuse(o->b, "a key cannot hold \\u0000");
    const size_t index = builder_intern(o->b, &o->names, name.data, name.size + 1);
    if (index == MAX_MEMBERS) builder_refuse(o->b, "an object has more than %d properties", MAX_MEMBERS);
    if (index == o->required.count) PUSH(o->b, o->required, false);
    o->required_count += required && !o->required.at[index];
    o->required.at[index] |= required;
}

static void declare_keys(object_draft *o, json_object *object, bool required) {
    json_object_iter entry;
    json_object_object_foreachC(object, entry) {
        declare(o, span_of(entry.key), required);
    }
}

static void declare_members(object_draft *o, json_object *constant) {
    const conjunction *all = o->all;
    /* Only required members can make an object impossible, which is all that a loose rule is asked. */
    for (size_t i = 0; i < all->count && !o->loose; i++)
        if (schema_uses(o->b, all->at[i], KEY_PROPERTIES))
            declare_keys(o, all->at[i]->values[KEY_PROPERTIES], false);
    for (size_t i = 0; i < o->listed.keys.count; i++) declare(o, span_of(o->listed.keys.at[i].data), false);
    for (size_t i = 0; i < all->count; i++) {
        const schema *s = all->at[i];
        json_object *required = schema_uses(o->b, s, KEY_REQUIRED) ? s->values[KEY_REQUIRED] : NULL;
        for (size_t k = 0; k < json_length(required); k++)
            declare(o, json_text(json_object_array_get_idx(required, k)), true);
        /* pydantic leaves a tag with a default out of "required", and yet needs it to choose the branch. */
        const span tag = json_text(json_member(s->values[KEY_DISCRIMINATOR], "propertyName"));
        if (tag.data && (!o->loose || s->is_context)) declare(o, tag, true);
    }
    if (constant) declare_keys(o, constant, true);
}

/* What the schemas say of the member with this name. NULL is for the others, which all match the pattern. */
static void gather_member(object_draft *o, const char *name, conjunction *value) {
    value->count = 0;
    builder_spend(o->b, span_of(name).size * (1 + o->all->count / 4));
    const bool matches = o->pattern && (!name || dfa_accepts(o->pattern, span_of(name)));
    if (matches) conjunction_add_json(o->c, value, o->pattern_value);
    for (size_t i = 0; i < o->all->count; i++) {
        const schema *s = o->all->at[i];
        json_object *own = name ? json_member(s->values[KEY_PROPERTIES], name) : NULL;
        if (own || !matches ||
            s->values[KEY_PATTERN_PROPERTIES] != o->pattern_owner->values[KEY_PATTERN_PROPERTIES])
            conjunction_add_json(o->c, value, own ? own : s->values[KEY_ADDITIONAL_PROPERTIES]);
    }
}

static const rule *declared_value(object_draft *o, const char *name, const schema *origin,
                                  json_object *constant) {
    json_object *part = NULL;
    if (constant && !json_object_object_get_ex(constant, name, &part)) return &no_value;
    if (!name_is_allowed(o, span_of(name))) return &no_value;
    conjunction value;
    gather_member(o, name, &value);
    if (constant) conjunction_add(o->c, &value, schema_of_constant(o->b, origin, part));
    return rule_for(o->c, &value, o->loose);
}

static const rule *other_value(object_draft *o) {
    conjunction value;
    gather_member(o, NULL, &value);
    for (size_t i = 0; i < value.count; i++)
        if (!value.at[i]->types) return NULL;
    return !o->has_list && allow_other_keys(o) ? rule_for(o->c, &value, false) : NULL;
}

/* Members are not counted while matching, so a count has to follow from the other keywords. */
static void check_unenforced(builder *b, const conjunction *all, uint32_t fewest, uint32_t most) {
    for (size_t i = 0; i < all->count; i++) {
        const schema *s = all->at[i];
        uint32_t min = 0, max = ENDLESS;
        schema_narrow(s, KEY_MIN_PROPERTIES, KEY_MAX_PROPERTIES, &min, &max);
        if (s->refused_for_objects) schema_refuse(b, s, s->refused_for_objects);
        if (fewest < min) schema_refuse(b, s, "minProperties");
        if (most > max) schema_refuse(b, s, "maxProperties");
    }
}

void add_object(compiler *c, rule_draft *draft, const conjunction *all, const schema *origin,
                json_object *constant) {
    builder *b = c->b;
    object_draft o = {.c = c, .b = b, .all = all, .loose = draft->loose};
    for (size_t i = 0; i < all->count; i++) read_pattern_properties(&o, all->at[i]);
    read_property_names(&o);
    declare_members(&o, constant);

    const uint32_t count = (uint32_t)o.required.count;
    member *members = KEEP(b, member, count + 1);
    literal_list names = {0};
    for (uint32_t i = 0; i < count; i++) {
        members[i].name = o.names.keys.at[i].data;
        members[i].value = declared_value(&o, members[i].name, origin, constant);
        if (!o.loose) PUSH(b, names, literal_of(b, span_of(members[i].name), i));
    }
    const rule *others = constant || o.loose ? NULL : other_value(&o);
    members[count] = (member){others, count, ""};
    for (uint32_t i = count; i-- > 0;) members[i].last_next = o.required.at[i] ? i : members[i + 1].last_next;
    if (!o.loose) check_unenforced(b, all, o.required_count, others ? ENDLESS : count);

    shape *key = KEEP(b, shape, 1), *made = add_shape(b, draft, SHAPE_OBJECT, JSON_OBJECT);
    key->kind = SHAPE_STRING;
    if (others) key->string = o.key;
    key->string.members = members;
    key->string.member_count = count;
    string_set_literals(b, &key->string, names);
    made->object.key = key;
    made->object.invites_others = o.pattern != NULL;
    for (size_t i = 0; i < all->count; i++)
        if (all->at[i]->values[KEY_ADDITIONAL_PROPERTIES]) made->object.invites_others = true;
}
