/* The module: its types, its constants, and the functions that need no handle. */
#define BINDING_IMPORTS_NUMPY
#include "binding.h"

#include <sys/mman.h>

/* (fd, identity) -> (status, bytes needed) */
static PyObject *format(PyObject *module, PyObject *args) {
    Segment s = {0};
    Identity identity;
    const char *packed;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "iy#", &s.fd, &packed, &length))
        return NULL;
    if (length != sizeof identity)
        return PyErr_Format(PyExc_ValueError, "an identity has %zu bytes", sizeof identity);
    memcpy(&identity, packed, sizeof identity);
    s.range = identity.range;
    void *address = mmap(NULL, s.range, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, s.fd, 0);
    if (address == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Status status = segment_format(&s, address, &identity);
    munmap(address, s.range);
    return Py_BuildValue("iK", (int)status, s.detail);
}

enum {
    HEADER_BYTES = sizeof(Header),
    EXTENSION_BYTES = sizeof(Extension),
    EXTENSION_FIXED_BYTES = offsetof(Extension, lists),
    EXTENT_OFFSET = offsetof(Header, extent),
    FIRST_HEAP_BYTES = FIRST_HEAP,
};
#define CONSTANT(name) {#name, name},
#define STATUS_CONSTANT(name) {"ST_" #name, ST_##name},
static const struct {
    const char *name;
    long value;
} constants[] = {
    /* clang-format off */
    STATUSES(STATUS_CONSTANT)
    CONSTANT(FORMAT_VERSION) CONSTANT(FEATURE_WHOLE_KEYS) CONSTANT(KNOWN_FEATURES) CONSTANT(LINE)
    CONSTANT(HEADER_BYTES) CONSTANT(EXTENSION_BYTES) CONSTANT(EXTENSION_FIXED_BYTES) CONSTANT(EXTENT_OFFSET)
    CONSTANT(FIRST_HEAP_BYTES) CONSTANT(PEER_LIMIT) CONSTANT(COMPONENT_LIMIT) CONSTANT(RANK_LIMIT)
    CONSTANT(BYTE_ATTACHED) CONSTANT(BYTE_REMOVING) CONSTANT(BYTE_ROLE) CONSTANT(BYTE_TURN) CONSTANT(BYTE_CREATING)
    CONSTANT(FIRST_KEY_BYTE) CONSTANT(BYTE_IN_RUN) CONSTANT(MARK_READ) CONSTANT(MARK_END_TOLD) CONSTANT(FEATURE_MARKS)
    CONSTANT(CLOSED) CONSTANT(BEGAN_CLOSED)
    CONSTANT(TICKET_WRITER) CONSTANT(TICKET_READER) CONSTANT(TICKET_WATCHER)
    CONSTANT(TICKET_RESERVATION) CONSTANT(TICKET_PRODUCER) CONSTANT(TICKET_LOST) CONSTANT(TICKET_LEASE)
    CONSTANT(TICKET_SUBSCRIPTION) CONSTANT(TICKET_CONSUMER) CONSTANT(TICKET_LAST_CONSUMER)
    CONSTANT(WANT_ANY) CONSTANT(WANT_LATEST) CONSTANT(ENDED_WELL) CONSTANT(FEATURE_BROADCAST) CONSTANT(FEATURE_FAST_PATH)
    CONSTANT(WANT_DEPTH) CONSTANT(FEATURE_DROPS_OLDEST) CONSTANT(FEATURE_DEPTH) CONSTANT(FEATURE_ARRAY)
    CONSTANT(FEATURE_UNTIL_EMPTY)
    CONSTANT(AS_ARRAY) CONSTANT(AS_TUPLE) CONSTANT(AS_DICT) CONSTANT(AS_GIVEN) CONSTANT(AS_NESTED)
    /* clang-format on */
};

static PyMethodDef functions[] = {
    {"format", format, METH_VARARGS, NULL},
    {"pad_rows_into", pad_rows_into, METH_VARARGS, NULL},
    {"direct_put", direct_put, METH_O, NULL},
    {"direct_get", direct_get, METH_O, NULL},
    {"pack_plain", (PyCFunction)(void (*)(void))pack_plain, METH_FASTCALL, NULL},
    {"learn_tensor_type", (PyCFunction)(void (*)(void))learn_tensor_type, METH_FASTCALL, NULL},
    {"bytes_around", bytes_around, METH_VARARGS, NULL},
    {"note_exit", note_exit, METH_O, NULL},
    {"tensor_array", tensor_array, METH_O, NULL},
    {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmstage._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    bool ready = module && (WouldBlock = PyErr_NewException("shmstage._core.WouldBlock", NULL, NULL)) &&
                 !PyModule_AddObjectRef(module, "WouldBlock", WouldBlock) && fork_watch();
    PyTypeObject *types[] = {&HandleType,      &DirectType, &ViewType,         &ReservationType,
                             &ParticipantType, &LeaseType,  &SubscriptionType, &ReceiptType,
                             &NotifierType,    &WaiterType, &ByteLockType,     &RegionType};
    for (size_t i = 0; ready && i < sizeof types / sizeof *types; i++)
        ready = !PyModule_AddType(module, types[i]);
    for (size_t i = 0; ready && i < sizeof constants / sizeof *constants; i++)
        ready = !PyModule_AddIntConstant(module, constants[i].name, constants[i].value);
    if (!ready)
        Py_CLEAR(module);
    return module;
}
