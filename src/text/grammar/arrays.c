/* The shape of an array. Each item gets the conjunction of what every schema says of it. */
#include "base/arith.h"
#include "text/grammar/compiler.h"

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
        for (size_t i = 0; i < all->count; i++)
            conjunction_add_json(c, &item, item_of(c->b, all->at[i], index));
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
