// Inline caches for the operations that mypyc leaves generic.
//
// To mypyc a `Struct`, a bitmap or an enum is any object. So it looks up each global, field and
// method by name every time, which is slower than the interpreter. As in the interpreter, each
// place in the code here remembers what it last found, and the version of the class or dict that it
// found it in. Python gives a class or a dict a new version whenever it changes, so a cache may
// borrow what it found. 0 is no version.
#include <CPy.h>
#include <structmember.h>

#define NOINLINE static __attribute__((noinline))
#define WITH_CACHE(Cache, function, ...) ({ static Cache cache; function(&cache, __VA_ARGS__); })

static inline uint64_t dict_version(PyObject *dict) {
#if PY_VERSION_HEX < 0x030E0000
    return ((PyDictObject *)dict)->ma_version_tag;
#else
    return 0; // dicts have no version any more, so nothing is cached
#endif
}

// Whether `metaclass` is a subclass of `type` that inherits this method unchanged.
static bool keeps_method_of_type(PyTypeObject *metaclass, const char *method) {
    PyObject *name = PyUnicode_InternFromString(method);
    if (name == NULL) {
        CPyError_OutOfMemory();
    }
    bool is_kept = _PyType_Lookup(metaclass, name) == _PyType_Lookup(&PyType_Type, name);
    Py_DECREF(name);
    return is_kept && PyType_IsSubtype(metaclass, &PyType_Type);
}

// Globals. translation.py puts `READ_GLOBAL` where the dict is a module's and the name a constant.

typedef struct {
    uint64_t version;
    PyObject *value;
} GlobalCache;

NOINLINE PyObject *read_global(GlobalCache *cache, PyObject *globals, PyObject *name) {
    if (likely(cache->version == dict_version(globals) && cache->version != 0)) {
        return Py_NewRef(cache->value);
    }
    cache->value = CPyDict_GetItem(globals, name);
    cache->version = cache->value == NULL ? 0 : dict_version(globals);
    return cache->value;
}

#define READ_GLOBAL(globals, name) WITH_CACHE(GlobalCache, read_global, globals, name)

// Attributes: an instance's slot or property, a module's global, or a class's constant.

typedef enum { UNCACHED, SLOT, PROPERTY, IN_MODULE, IN_CLASS } AttributeKind;

typedef struct {
    PyObject *name;       // owned, so that no other name can take its address
    unsigned int version; // of the object's class
    AttributeKind kind;
    uint64_t detail; // a slot's offset, or the version of the module's dict or of the class
    PyObject *found; // the property's descriptor, or the value in the module or class
} AttributeCache;

static inline PyObject *dict_of_module(PyObject *module) {
    return *(PyObject **)((char *)module + PyModule_Type.tp_dictoffset);
}

static AttributeKind find_attribute(AttributeCache *cache, PyObject *object, PyObject *name) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject *found = cache->found = _PyType_Lookup(type, name);
    if (found == NULL && PyModule_CheckExact(object)) {
        cache->found = PyDict_GetItem(dict_of_module(object), name);
        cache->detail = dict_version(dict_of_module(object));
        return cache->found != NULL && cache->detail != 0 ? IN_MODULE : UNCACHED;
    }
    if (found == NULL && PyType_Check(object) && keeps_method_of_type(type, "__getattribute__")) {
        found = cache->found = _PyType_Lookup((PyTypeObject *)object, name);
        cache->detail = ((PyTypeObject *)object)->tp_version_tag;
        bool is_constant = found != NULL && Py_TYPE(found)->tp_descr_get == NULL;
        return is_constant && cache->detail != 0 ? IN_CLASS : UNCACHED;
    }
    if (found == NULL || type->tp_getattro != PyObject_GenericGetAttr) {
        return UNCACHED;
    }
    if (Py_IS_TYPE(found, &PyMemberDescr_Type) && PyType_IsSubtype(type, PyDescr_TYPE(found))) {
        PyMemberDef *member = ((PyMemberDescrObject *)found)->d_member;
        cache->detail = member->offset;
        return member->type == T_OBJECT_EX && (member->flags & ~READONLY) == 0 ? SLOT : UNCACHED;
    }
    return Py_IS_TYPE(found, &PyGetSetDescr_Type) ? PROPERTY : UNCACHED;
}

NOINLINE PyObject *read_other_attribute(AttributeCache *cache, PyObject *object, PyObject *name) {
    PyTypeObject *type = Py_TYPE(object);
    if (type->tp_version_tag == cache->version && name == cache->name) {
        switch (cache->kind) {
        case PROPERTY:
            return PyGetSetDescr_Type.tp_descr_get(cache->found, object, (PyObject *)type);
        case IN_MODULE:
            if (dict_version(dict_of_module(object)) == cache->detail) {
                return Py_NewRef(cache->found);
            }
            break;
        case IN_CLASS:
            if (((PyTypeObject *)object)->tp_version_tag == cache->detail) {
                return Py_NewRef(cache->found);
            }
            break;
        default:
            return CPyObject_GetAttr(object, name);
        }
    }
    Py_XSETREF(cache->name, Py_NewRef(name));
    AttributeKind kind = PyUnicode_CheckExact(name) ? find_attribute(cache, object, name) : UNCACHED;
    cache->version = type->tp_version_tag;
    cache->kind = cache->version == 0 ? UNCACHED : kind;
    return CPyObject_GetAttr(object, name);
}

NOINLINE PyObject *read_attribute(AttributeCache *cache, PyObject *object, PyObject *name) {
    bool is_same = Py_TYPE(object)->tp_version_tag == cache->version && name == cache->name;
    if (likely(is_same && cache->kind == SLOT)) {
        PyObject *value = *(PyObject **)((char *)object + cache->detail);
        if (likely(value != NULL)) {
            return Py_NewRef(value);
        }
    }
    return read_other_attribute(cache, object, name);
}

#undef CPyObject_GetAttr
#define CPyObject_GetAttr(object, name) WITH_CACHE(AttributeCache, read_attribute, object, name)

// Methods of objects that have no `__dict__`, in which an attribute could hide the method.

typedef struct {
    unsigned int version; // of the object's class
    PyObject *method;     // NULL if it has to be looked up
} MethodCache;

NOINLINE PyObject *call_method(
    MethodCache *cache, PyObject *name, PyObject *const *args, size_t count, PyObject *keywords
) {
    PyTypeObject *type = Py_TYPE(args[0]);
    if (unlikely(type->tp_version_tag != cache->version)) {
        PyObject *found = _PyType_Lookup(type, name);
        bool is_plain = type->tp_getattro == PyObject_GenericGetAttr && type->tp_dictoffset == 0 &&
                        !PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT);
        bool is_method = found && PyType_HasFeature(Py_TYPE(found), Py_TPFLAGS_METHOD_DESCRIPTOR);
        cache->version = type->tp_version_tag;
        cache->method = is_plain && is_method && cache->version != 0 ? found : NULL;
    }
    if (cache->method == NULL) {
        return PyObject_VectorcallMethod(name, args, count, keywords);
    }
    PyObject *method = Py_NewRef(cache->method); // the call may change the class
    PyObject *result = PyObject_Vectorcall(method, args, PyVectorcall_NARGS(count), keywords);
    Py_DECREF(method);
    return result;
}

// mypyc's names of methods are constants.
#define PyObject_VectorcallMethod(...) WITH_CACHE(MethodCache, call_method, __VA_ARGS__)

// `isinstance` with a class whose metaclass keeps the usual check, as a `Struct`'s does. Like
// mypyc's check for its own classes, it goes by the object's real type and not by `__class__`.

typedef struct {
    unsigned int version; // of the metaclass
    bool is_usual;
} MetaclassCache;

NOINLINE int is_instance(MetaclassCache *cache, PyObject *object, PyObject *class) {
    PyTypeObject *metaclass = Py_TYPE(class);
    if (unlikely(metaclass->tp_version_tag != cache->version)) {
        bool is_usual = keeps_method_of_type(metaclass, "__instancecheck__");
        cache->version = metaclass->tp_version_tag;
        cache->is_usual = is_usual && cache->version != 0;
    }
    return cache->is_usual ? PyObject_TypeCheck(object, (PyTypeObject *)class)
                           : PyObject_IsInstance(object, class);
}

#define PyObject_IsInstance(object, class) WITH_CACHE(MetaclassCache, is_instance, object, class)
