/* The module: its constants, and the two calls that come before there is a handle. */
#define BINDING_IMPORTS_NUMPY
#include "binding.h"

#include <sys/mman.h>

PyObject *WouldBlock;

/* (fd, range, capacity, memory_limit, producers, key_components, description) -> (status, bytes needed) */
static PyObject *format(PyObject *module, PyObject *args) {
    Segment s = {0};
    Identity identity = {0};
    const char *description;
    if (!PyArg_ParseTuple(args, "ikkkkky#", &s.fd, &identity.range, &identity.capacity, &identity.memory_limit,
                          &identity.producers, &identity.key_components, &description, &identity.description_length))
        return NULL;
    s.range = identity.range;
    void *address = mmap(NULL, s.range, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, s.fd, 0);
    if (address == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Status status = segment_format(&s, address, identity, description);
    munmap(address, s.range);
    return Py_BuildValue("iK", (int)status, s.detail);
}

/* fd -> (description, key_components). ValueError says what is wrong with it. */
static PyObject *identify(PyObject *module, PyObject *fd) {
    Identity identity;
    char *description;
    const char *problem = segment_identify((int)PyLong_AsLong(fd), &identity, &description);
    if (problem)
        return PyErr_Format(PyExc_ValueError, "%s", problem);
    PyObject *result =
        Py_BuildValue("y#K", description, (Py_ssize_t)identity.description_length, identity.key_components);
    free(description);
    return result;
}

#define CONSTANT(name) {#name, name},
#define STATUS_CONSTANT(name) {"ST_" #name, ST_##name},
static const struct {
    const char *name;
    long value;
} constants[] = {
    /* clang-format off */
    STATUSES(STATUS_CONSTANT)
    CONSTANT(FORMAT_VERSION) CONSTANT(PEER_LIMIT) CONSTANT(COMPONENT_LIMIT) CONSTANT(RANK_LIMIT)
    CONSTANT(BYTE_ATTACHED) CONSTANT(BYTE_REMOVING) CONSTANT(BYTE_ROLE) CONSTANT(BYTE_TURN)
    CONSTANT(TICKET_WRITER) CONSTANT(TICKET_READER) CONSTANT(TICKET_WATCHER)
    CONSTANT(TICKET_RESERVATION) CONSTANT(TICKET_PRODUCER) CONSTANT(TICKET_LOST)
    CONSTANT(AS_ARRAY) CONSTANT(AS_TUPLE) CONSTANT(AS_DICT) CONSTANT(AS_GIVEN)
    /* clang-format on */
};

static PyMethodDef functions[] = {{"format", format, METH_VARARGS, NULL}, {"identify", identify, METH_O, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmstage._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    bool ready = module && (WouldBlock = PyErr_NewException("shmstage._core.WouldBlock", NULL, NULL)) &&
                 !PyModule_AddObjectRef(module, "WouldBlock", WouldBlock) && !PyModule_AddType(module, &HandleType) &&
                 !PyModule_AddType(module, &HoldType) && !PyModule_AddType(module, &WaiterType) && fork_watch();
    for (size_t i = 0; ready && i < sizeof constants / sizeof *constants; i++)
        ready = !PyModule_AddIntConstant(module, constants[i].name, constants[i].value);
    if (!ready)
        Py_CLEAR(module);
    return module;
}
