"""The structs and constants of spanattn.h. A test compares their layouts with the compiler's."""

from ctypes import POINTER, Structure, c_char, c_double, c_int32, c_int64, c_size_t, c_uint32, c_void_p

HOST, CUDA, OTHER_DEVICE = range(3)
UNSUPPORTED = 3  # a status
BACKEND_IDS = {"sm90": 1, "sm80": 4, "cpu": 3, "portable": 2}
PRECISIONS = {"full": 0, "8bit": 1}


class Device(Structure):
    _fields_ = (("type", c_int32), ("index", c_int32))


class View(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("device", Device),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 4),
    )


class Term(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("kind", c_int32),
        *((name, c_int64) for name in ("lower", "upper", "align", "block_queries", "block_keys", "tokens")),
        *((name, View) for name in ("map", "q_ranges", "k_ranges", "kinds")),
    )


class Mask(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("term_count", c_int32),
        ("terms", POINTER(Term)),
        *((name, View) for name in ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "k_lens")),
        ("starts_at_zero", c_int32),
        ("is_validated", c_int32),
    )


class Gradients(Structure):
    _fields_ = (
        ("size", c_uint32),
        *((name, View) for name in ("dout", "dlse", "dq", "dk", "dv", "dbias", "dsinks")),
        ("dmasks", POINTER(View)),
        ("dmask_count", c_int32),
        ("accumulate", c_int32),
    )


class Part(Structure):
    _fields_ = (
        ("size", c_uint32),
        *((name, c_int64) for name in ("first_query", "first_key", "first_head")),
        *((name, c_int64) for name in ("total_queries", "total_keys", "total_heads")),
    )


class Call(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("backend", c_int32),
        *((name, View) for name in ("q", "k", "v", "out", "lse", "lse_parts", "bias", "alibi_slopes", "sinks")),
        ("mask", c_void_p),
        ("gradients", POINTER(Gradients)),
        *((name, c_double) for name in ("scale", "softcap", "dropout_p")),
        ("has_scale", c_int32),
        ("deterministic", c_int32),
        ("stream", c_void_p),
        ("plan", c_void_p),
        ("plan_bytes", c_size_t),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("dropout_seed", View),
        ("threads", c_int64),
        ("part", POINTER(Part)),
        ("merges", c_int32),
        ("spare_processors", c_int32),
        *((name, View) for name in ("page_table", "first_slots", "out_residual", "weight_excess", "lse_residual")),
        ("precision", c_int64),
        ("quantised", c_void_p),
        ("quantised_bytes", c_size_t),
    )


class Appending(Structure):
    _fields_ = (
        ("size", c_uint32),
        *((name, View) for name in ("k_cache", "v_cache", "page_table", "first_slots", "k", "v", "cu_seqlens")),
        *((name, View) for name in ("lengths", "new_lengths", "rotary_cos", "rotary_sin", "positions")),
        *((name, View) for name in ("q", "rotated_q", "cu_seqlens_q")),
        ("interleaved", c_int32),
        ("queries_share_position", c_int32),
        ("stream", c_void_p),
        ("threads", c_int64),
    )


class Merging(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("count", c_int32),
        ("outs", POINTER(View)),
        ("lses", POINTER(View)),
        ("out", View),
        ("lse", View),
        ("stream", c_void_p),
        ("threads", c_int64),
        ("out_residual", View),
    )


class BlockChoice(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("q", View),
        ("k", View),
        ("block_queries", c_int64),
        ("block_keys", c_int64),
        ("share", c_double),
        ("keep", c_void_p),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("stream", c_void_p),
        ("threads", c_int64),
    )


class Dispatch(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("backend", c_int32),
        ("tile_queries", c_int32),
        ("tile_keys", c_int32),
        ("plan_bytes", c_size_t),
        ("workspace_bytes", c_size_t),
        ("is_fallback", c_int32),
        ("reason", c_char * 252),
        ("precision", c_int64),
        ("quantised_bytes", c_size_t),
    )


class Extent(Structure):
    _fields_ = tuple((name, c_int64) for name in ("batch", "queries", "keys", "heads"))


class TileCounts(Structure):
    _fields_ = tuple((name, c_int64) for name in ("full", "partial", "skipped"))
