/* The shapes of arrays and objects. Each item or member gets the conjunction of what every schema says of it.
 */
#include "base/arith.h"
#include "text/grammar/compiler.h"

static const rule no_value = {.nesting = IMPOSSIBLE};

static void add_part(compiler *c, conjunction *part, json_object *json) {
    builder_spend(c->b, 8);
    if (json) conjunction_add(c, part, schema_read(c->b, &c->root.schemas, json));
}

/* ---- Arrays */

/* Before 2020-12, prefixItems was called items, and items additionalItems. */
static json_object *prefix_of(const schema *s) {
    if (s->values[KEY_PREFIX_ITEMS]) return s->values[KEY_PREFIX_ITEMS];
    return json_object_is_type(s->values[KEY_ITEMS], json_type_array) ? s->values[KEY_ITEMS] : NULL;
}

static json_object *item_of(builder *b, const schema *s, size_t index) {
    json_object *prefix = prefix_of(s), *items = s->values[KEY_ITEMS];
    if (prefix != items && json_object_is_type(items, json_type_array) && schema_uses(b, s, KEY_ITEMS))
        builder_refuse(b, "beside prefixItems, it must be one schema");
    if (index < json_length(prefix)) return json_object_array_get_idx(prefix, index);
    return prefix && prefix == items ? s->values[KEY_ADDITIONAL_ITEMS] : items;
}

void add_array(compiler *c, rule_draft *draft, const conjunction *all, const schema *origin,
               json_object *constant) {
    uint32_t prefix_count = (uint32_t)json_length(constant);
    uint32_t min_items = prefix_count, max_items = constant ? prefix_count : ENDLESS;
    for (size_t i = 0; i < all->count; i++) {
        const schema *s = all->at[i];
        if (s->refused_for_arrays && !draft->loose) schema_refuse(c->b, s, s->refused_for_arrays);
        schema_narrow(s, KEY_MIN_ITEMS, KEY_MAX_ITEMS, &min_items, &max_items);
        prefix_count = MAX_OF(prefix_count, (uint32_t)json_length(prefix_of(s)));
    }
    if (min_items > max_items) return;

    const rule **items = KEEP(c->b, const rule *, prefix_count + 1);
    for (uint32_t index = 0; index <= prefix_count && index < max_items; index++) {
        conjunction item;
        item.count = 0;
        for (size_t i = 0; i < all->count; i++) add_part(c, &item, item_of(c->b, all->at[i], index));
        if (constant)
            conjunction_add(c, &item,
                            schema_of_constant(c->b, origin, json_object_array_get_idx(constant, index)));
        items[index] = rule_for(c, &item, draft->loose);
    }
    shape *made = add_shape(c->b, draft, SHAPE_ARRAY, JSON_ARRAY);
    made->array.items = items;
    made->array.prefix_count = prefix_count;
    made->array.min_items = min_items;
    made->array.max_items = max_items;
}

/* ---- Objects */

/* The declared members, in the order in which they are first named. */
typedef struct {
    builder *b;
    interner names; /* with their terminators */
    LIST(bool) required;
    uint32_t required_count;
} member_list;

static void declare(member_list *list, span name, bool required) {
    if (strlen(name.data) != name.size) builder_refuse(list->b, "a key cannot hold \\u0000");
    const size_t index = builder_intern(list->b, &list->names, name.data, name.size + 1);
    if (index == MAX_MEMBERS) builder_refuse(list->b, "an object has more than %d properties", MAX_MEMBERS);
    if (index == list->required.count) PUSH(list->b, list->required, false);
    list->required_count += required && !list->required.at[index];
    list->required.at[index] |= required;
}

static void declare_keys(member_list *list, json_object *object, bool required) {
    json_object_iter entry;
    json_object_object_foreachC(object, entry) {
        declare(list, span_of(entry.key), required);
    }
}

static member_list list_members(builder *b, const conjunction *all, json_object *constant, bool loose) {
    member_list list = {.b = b};
    /* Only required members can make an object impossible, which is all that a loose rule is asked. */
    for (size_t i = 0; i < all->count && !loose; i++)
        if (schema_uses(b, all->at[i], KEY_PROPERTIES))
            declare_keys(&list, all->at[i]->values[KEY_PROPERTIES], false);
    for (size_t i = 0; i < all->count; i++) {
        const schema *s = all->at[i];
        json_object *required = schema_uses(b, s, KEY_REQUIRED) ? s->values[KEY_REQUIRED] : NULL;
        for (size_t k = 0; k < json_length(required); k++)
            declare(&list, json_text(json_object_array_get_idx(required, k)), true);
        /* pydantic leaves a tag with a default out of "required", and yet needs it to choose the branch. */
        const span tag = json_text(json_member(s->values[KEY_DISCRIMINATOR], "propertyName"));
        if (tag.data && (!loose || s->is_context)) declare(&list, tag, true);
    }
    if (constant) declare_keys(&list, constant, true);
    return list;
}

/* What the schemas say of the member with this name, or with NULL of all that are not declared. */
static void gather_member(compiler *c, const conjunction *all, const char *name, conjunction *value) {
    value->count = 0;
    for (size_t i = 0; i < all->count; i++) {
        json_object *const *values = all->at[i]->values;
        builder_spend(c->b, name ? strlen(name) / 4 : 0);
        json_object *own = name ? json_member(values[KEY_PROPERTIES], name) : NULL;
        add_part(c, value, own ? own : values[KEY_ADDITIONAL_PROPERTIES]);
    }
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

static bool allows_nothing(const conjunction *all) {
    for (size_t i = 0; i < all->count; i++)
        if (!all->at[i]->types) return true;
    return false;
}

void add_object(compiler *c, rule_draft *draft, const conjunction *all, const schema *origin,
                json_object *constant) {
    builder *b = c->b;
    const member_list list = list_members(b, all, constant, draft->loose);
    const uint32_t count = (uint32_t)list.required.count;
    member *members = KEEP(b, member, count + 1);
    literal_list names = {0};
    conjunction value;
    for (uint32_t i = 0; i < count; i++) {
        const char *name = members[i].name = list.names.keys.at[i].data;
        json_object *part = NULL;
        members[i].value = &no_value;
        if (!draft->loose) PUSH(b, names, literal_of(b, span_of(name), i));
        if (constant && !json_object_object_get_ex(constant, name, &part)) continue;
        if (!draft->loose && c->strings && !dfa_accepts(c->strings, span_of(name))) continue;
        gather_member(c, all, name, &value);
        if (constant) conjunction_add(c, &value, schema_of_constant(b, origin, part));
        members[i].value = rule_for(c, &value, draft->loose);
    }
    gather_member(c, all, NULL, &value);
    const bool closed = constant || draft->loose || allows_nothing(&value);
    members[count] = (member){closed ? NULL : rule_for(c, &value, false), count, ""};
    for (uint32_t i = count; i-- > 0;)
        members[i].last_next = list.required.at[i] ? i : members[i + 1].last_next;
    if (!draft->loose) check_unenforced(b, all, list.required_count, closed ? count : ENDLESS);

    shape *key = KEEP(b, shape, 1), *made = add_shape(b, draft, SHAPE_OBJECT, JSON_OBJECT);
    key->kind = SHAPE_STRING;
    key->string =
        (string_shape){.open = true, .max_length = ENDLESS, .members = members, .member_count = count};
    string_set_literals(b, &key->string, names);
    string_set_pattern(b, &key->string, c->strings);
    made->object.key = key;
    for (size_t i = 0; i < all->count; i++)
        made->object.invites_others |= all->at[i]->values[KEY_ADDITIONAL_PROPERTIES] != NULL;
}
