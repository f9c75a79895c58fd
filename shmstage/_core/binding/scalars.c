/* Python's numbers and strings, where one is a whole component. Only what plainly fits its dtype is taken here. The
 * rest goes to Python, which has the rules and words the errors. */
#include "binding.h"

#include <float.h>
#include <math.h>

#define STORE_AS(type, value) (memcpy(bits, &(type){(type)(value)}, sizeof(type)), true)

static bool pack_real(double value, int type, u64 *bits) {
    if (type == NPY_DOUBLE)
        return STORE_AS(double, value);
    return type == NPY_FLOAT && fabs(value) <= FLT_MAX && STORE_AS(float, value);
}

static bool pack_integer(PyObject *number, const PyArray_Descr *dtype, u64 *bits) {
    int overflow, type = dtype->type_num;
    i64 value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow)
        return false;
    if (!PyTypeNum_ISINTEGER(type))
        return -(1 << FLT_MANT_DIG) <= value && value <= 1 << FLT_MANT_DIG && pack_real((double)value, type, bits);
    if (value < 0 && PyTypeNum_ISUNSIGNED(type))
        return false;
    int value_bits = 8 * (int)PyDataType_ELSIZE(dtype) - PyTypeNum_ISSIGNED(type);
    if (value_bits < 63 && (value < 0 ? ~value : value) >> value_bits)
        return false;
    switch (PyDataType_ELSIZE(dtype)) {
    case 1:
        return STORE_AS(uint8_t, value);
    case 2:
        return STORE_AS(uint16_t, value);
    case 4:
        return STORE_AS(uint32_t, value);
    default:
        return STORE_AS(u64, value);
    }
}

bool number_pack(PyObject *value, PyArray_Descr *dtype, u64 *bits) {
    if (PyLong_CheckExact(value))
        return pack_integer(value, dtype, bits);
    if (PyFloat_CheckExact(value))
        return pack_real(PyFloat_AS_DOUBLE(value), dtype->type_num, bits);
    if (PyBool_Check(value))
        return dtype->type_num == NPY_BOOL && STORE_AS(uint8_t, value == Py_True);
    if (!Py_IS_TYPE(value, dtype->typeobj) || !PyDataType_ISNUMBER(dtype) || PyDataType_ELSIZE(dtype) > 8)
        return false;
    PyArray_ScalarAsCtype(value, bits);
    return true;
}

PyObject *string_pack(PyObject *value, const PyArray_Descr *dtype) {
    bool is_text = dtype->type_num == NPY_VSTRING && PyUnicode_CheckExact(value);
    if (!is_text && !(dtype->type_num == NPY_OBJECT && PyBytes_CheckExact(value)))
        return NULL;
    PyObject *bytes = is_text ? PyUnicode_AsUTF8String(value) : Py_NewRef(value);
    u64 length = bytes ? (u64)PyBytes_GET_SIZE(bytes) : 0;
    PyObject *payload = bytes ? PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(sizeof length + length)) : NULL;
    if (payload) {
        memcpy(PyBytes_AS_STRING(payload), &length, sizeof length);
        memcpy(PyBytes_AS_STRING(payload) + sizeof length, PyBytes_AS_STRING(bytes), length);
    }
    Py_XDECREF(bytes);
    return payload;
}

bool is_one_string(const Record *r, const Field *f) {
    return !f->rank && f->nbytes >= sizeof(u64) && *(const u64 *)field_payload(r, f) == f->nbytes - sizeof(u64);
}

PyObject *string_unpack(PyObject *empty, const Record *r, const Field *f) {
    PyArrayObject *array = (PyArrayObject *)empty;
    const char *text = field_payload(r, f) + sizeof(u64);
    Py_ssize_t length = (Py_ssize_t)(f->nbytes - sizeof(u64));
    PyObject *item = PyArray_TYPE(array) == NPY_OBJECT ? PyBytes_FromStringAndSize(text, length)
                                                       : PyUnicode_DecodeUTF8(text, length, NULL);
    if (!item || PyArray_Pack(PyArray_DESCR(array), PyArray_DATA(array), item))
        Py_CLEAR(empty);
    Py_XDECREF(item);
    return empty;
}
