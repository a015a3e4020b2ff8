use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use super::layout::*;
use crate::ops::constants;

/// Appends assertions of a structure's size and of its fields' offsets.
macro_rules! compare {
    ($source:expr, $ours:ty = $theirs:literal: $($field:ident $(= $path:literal)?),+) => {
        assert_c(&mut $source, format!("sizeof(struct {})", $theirs), size_of::<$ours>() as i64);
        $(
            let path = [$($path,)? stringify!($field)][0];
            let offset = offset_of!($ours, $field) as i64;
            assert_c(&mut $source, format!("offsetof(struct {}, {path})", $theirs), offset);
        )+
    };
}

fn assert_c(source: &mut String, expression: String, value: i64) {
    writeln!(source, "static_assert({expression} == {value}, \"{expression}\");").unwrap();
}

#[test]
#[ignore = "it needs ggml's headers: run .ci/ggml/check"]
fn the_declarations_are_those_of_the_headers() {
    let mut c = "#include \"ggml-impl.h\"\n#include \"ggml-backend-impl.h\"\n".to_owned();
    compare!(c, Tensor = "ggml_tensor": dtype = "type", buffer, ne, nb, op, op_params, flags, src,
        view_src, view_offs, data, name, extra, padding);
    compare!(c, Cgraph = "ggml_cgraph": size, n_nodes, n_leafs, nodes, grads, grad_accs, leafs,
        use_counts, visited_hash_set, order, uid);
    compare!(c, TensorSet = "ggml_hash_set": size, used, keys);
    compare!(c, Registry = "ggml_backend_reg": api_version, get_name = "iface.get_name",
        get_device_count = "iface.get_device_count", get_device = "iface.get_device",
        get_proc_address = "iface.get_proc_address", context);
    compare!(c, Device = "ggml_backend_device": get_name = "iface.get_name",
        get_description = "iface.get_description", get_memory = "iface.get_memory",
        get_type = "iface.get_type", get_props = "iface.get_props",
        init_backend = "iface.init_backend", get_buffer_type = "iface.get_buffer_type",
        get_host_buffer_type = "iface.get_host_buffer_type",
        buffer_from_host_ptr = "iface.buffer_from_host_ptr", supports_op = "iface.supports_op",
        supports_buft = "iface.supports_buft", offload_op = "iface.offload_op",
        event_new = "iface.event_new", reg, context);
    compare!(c, Properties = "ggml_backend_dev_props": name, description, memory_free, memory_total,
        kind = "type", device_id, capabilities = "caps", mmap_support = "caps.mmap_support");
    compare!(c, BufferType = "ggml_backend_buffer_type": get_name = "iface.get_name",
        alloc_buffer = "iface.alloc_buffer", alloc_buffer_n = "iface.alloc_buffer_n",
        get_alignment = "iface.get_alignment", get_max_size = "iface.get_max_size",
        get_alloc_size = "iface.get_alloc_size", get_alloc_size_n = "iface.get_alloc_size_n",
        is_host = "iface.is_host", device, context);
    compare!(c, BufferCalls = "ggml_backend_buffer_i": free_buffer, get_base, init_tensor,
        memset_tensor, set_tensor, get_tensor, set_tensor_2d, cpy_tensor, clear, reset);
    compare!(c, Buffer = "ggml_backend_buffer": iface, buft, context, size, usage);
    compare!(c, Backend = "ggml_backend": guid, get_name = "iface.get_name", free = "iface.free",
        set_tensor_async = "iface.set_tensor_async", graph_compute = "iface.graph_compute",
        event_record = "iface.event_record", device, context);
    let own = [
        ("BACKEND_API_VERSION", API_VERSION),
        ("STATUS_ALLOC_FAILED", STATUS_ALLOC_FAILED),
        ("STATUS_FAILED", STATUS_FAILED),
        ("STATUS_SUCCESS", STATUS_SUCCESS),
        ("LOG_LEVEL_DEBUG", LOG_DEBUG),
        ("LOG_LEVEL_INFO", LOG_INFO),
        ("LOG_LEVEL_WARN", LOG_WARN),
        ("LOG_LEVEL_ERROR", LOG_ERROR),
        ("BACKEND_BUFFER_USAGE_WEIGHTS", USAGE_WEIGHTS),
        ("BACKEND_BUFFER_USAGE_COMPUTE", USAGE_COMPUTE),
        ("BACKEND_DEVICE_TYPE_GPU", DEVICE_GPU),
        ("BACKEND_DEVICE_TYPE_IGPU", DEVICE_INTEGRATED_GPU),
        ("TENSOR_FLAG_INPUT", FLAG_INPUT),
        ("TENSOR_FLAG_COMPUTE", FLAG_COMPUTE),
    ];
    for (name, value) in own.iter().chain(constants::ALL) {
        assert_c(&mut c, format!("GGML_{name}"), (*value).into());
    }

    let headers = std::env::var("VKGRAPH_TEST_GGML_HEADERS").expect("the folder of the headers");
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, c).unwrap();
    let mut compiler = Command::new("cc");
    let output =
        compiler.args(["-fsyntax-only", "-I", &headers]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
