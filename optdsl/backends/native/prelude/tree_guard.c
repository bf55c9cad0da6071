// Checks that trees have their recorded structure, and lists their arrays. Requires
// buffer_resolver.c. native/fast_path/tree_guard.py builds the structures that it reads.

// PyArrayObject, whose layout is part of NumPy's ABI.
typedef struct {
    char header[OD_OBJECT_HEADER_SIZE], *data;
    int rank;
    intptr_t *shape, *strides;
    void *base, *dtype;
    int flags;
} NumpyArray;
enum { CONTIGUOUS_AND_ALIGNED = 0x101, WRITEABLE = 0x400 };

int od_inspect_numpy(const NumpyArray *array, int64_t use, ArrayInfo *info) {
    info->address = (intptr_t)array->data, info->dtype = (intptr_t)array->dtype;
    info->rank = array->rank;
    for (int axis = 0; axis < array->rank; axis++) info->shape[axis] = array->shape[axis];
    const int required_flags = use == CHECKED ? 0 : CONTIGUOUS_AND_ALIGNED | (use == READ ? 0 : WRITEABLE);
    return (array->flags & required_flags) == required_flags ? USABLE : UNUSABLE;
}

// DLTensor and DLPackExchangeAPI, as DLPack 1 defines them.
typedef struct {
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} DlpackTensor;
typedef struct {
    uint32_t major_version, minor_version;
    void *previous_api, *owning_functions[3];
    int (*describe_tensor)(const void *, DlpackTensor *);
} DlpackApi;
enum { DLPACK_CPU = 1 };
static const DlpackApi *dlpack_api;
static void (*clear_python_error)(void);

// Returns whether od_inspect_dlpack can use the API in `capsule`.
int64_t od_register_dlpack(void *capsule, const char *(*get_name)(void *),
                           void *(*get_pointer)(void *, const char *), void (*clear_error)(void)) {
    dlpack_api = get_pointer(capsule, get_name(capsule)), clear_python_error = clear_error;
    return dlpack_api->major_version == 1 && dlpack_api->describe_tensor;
}

// The shape in `info` is followed by the strides, so a tensor matches only in its recorded layout.
int od_inspect_dlpack(const void *object, int64_t use, ArrayInfo *info) {
    DlpackTensor tensor;
    if (dlpack_api->describe_tensor(object, &tensor)) return clear_python_error(), MISMATCHED;
    if (tensor.device_type != DLPACK_CPU || 2 * tensor.rank > MAX_RANK) return MISMATCHED;
    info->address = (intptr_t)tensor.data + tensor.byte_offset;
    info->dtype = tensor.type_code << 8 | tensor.bits, info->rank = 2 * tensor.rank;
    for (int axis = 0; axis < tensor.rank; axis++) {
        info->shape[axis] = tensor.shape[axis];
        info->shape[tensor.rank + axis] = tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
    }
    const int is_aligned = tensor.data && !(info->address & (tensor.bits / 8 - 1));
    return use == CHECKED || is_aligned ? USABLE : UNUSABLE;
}

// One recorded object. The table lists the objects in preorder.
typedef struct {
    void *(*get_from_parent)(void *, void *);  // null for the next item of the parent dict
    void *key, *type;
    int64_t length, child_count;    // of a container; any other object has a negative length
    const int64_t *signature;       // of an array: its dtype, rank and shape
    const BufferRequest *request;   // of an operand
    int64_t needs_unique_reference; // a tuple that contains replaced arrays must not be shared
} GuardNode;
typedef struct {
    ResolverState *state;
    int (*inspect_array)(const void *, int64_t, ArrayInfo *);
    const GuardNode *nodes;
} TreeGuard;

static int check_array(const TreeGuard *guard, const GuardNode *node, void *array) {
    ArrayInfo info;
    const int status = guard->inspect_array(array, node->request ? node->request->use : CHECKED, &info);
    if (status == MISMATCHED || info.dtype != node->signature[0] || info.rank != node->signature[1])
        return MISMATCHED;
    for (int64_t axis = 0; axis < info.rank; axis++)
        if (info.shape[axis] != node->signature[2 + axis]) return MISMATCHED;
    if (status == USABLE && node->request && node->request->target)
        record_address(guard->state, node->request, info.address);
    return status;
}

static int check_node(const TreeGuard *guard, const GuardNode **next, void *object, void *operands) {
    const PythonApi *python = &guard->state->python;
    const GuardNode *node = (*next)++;
    // An object's header starts with its reference count and ends with its type.
    if (!object || *(void **)((char *)object + OD_OBJECT_HEADER_SIZE - sizeof(void *)) != node->type)
        return MISMATCHED;
    if (node->signature) {
        const int status = check_array(guard, node, object);
        return node->request && python->append_item(operands, object) ? MISMATCHED : status;
    }
    if (node->length >= 0 && python->get_length(object) != node->length) return MISMATCHED;
    int max_status = node->needs_unique_reference && *(const intptr_t *)object != 1 ? UNUSABLE : USABLE;
    for (ptrdiff_t cursor = 0, i = 0; i < node->child_count && max_status != MISMATCHED; i++) {
        void *key, *child;
        if ((*next)->get_from_parent) child = (*next)->get_from_parent(object, (*next)->key);
        else if (!python->get_next_item(object, &cursor, &key, &child) ||
                 python->compare_objects(key, (*next)->key, PY_EQ) != 1) return MISMATCHED;
        const int status = check_node(guard, next, child, operands);
        max_status = status > max_status ? status : max_status;
    }
    return max_status;
}

// Returns the status of `trees`. Appends each operand to the list `operands`, and records its address.
int64_t od_check_trees(const TreeGuard *guard, void *trees, void *operands) {
    const GuardNode *next = guard->nodes;
    return check_node(guard, &next, trees, operands);
}
