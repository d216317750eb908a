"""Run by TensorFlow's interpreter: writes checkpoints under a folder, and records what its own reader sees in them."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

NUMERIC = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "qint8 quint8 qint16 quint16 qint32 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz "
    "int4 uint4 int2 uint2 float4_e2m1fn"
)
random = np.random.default_rng(7)


def save(prefix, parts):
    names, slices, tensors = zip(*parts, strict=True)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=tensors)


def write_dtypes():
    parts = [
        ("strings", "", tf.constant([[b"", b"\x00\xff"], ["é".encode(), b"long" * 5000]])),
        ("string scalar", "", tf.constant(b"alone\x00")),
        ("no strings", "", tf.zeros([0, 2], tf.string)),
        ("scalar [bold]é", "", tf.constant(2.5)),
        ("empty", "", tf.zeros([3, 0])),
    ]
    for name in NUMERIC.split():
        dtype = tf.as_dtype(name)
        values = random.integers(0, 2 if name in ("bool", "int2", "uint2") else 7, (3, 5))
        parts.append((name, "", tf.constant(values.astype(dtype.as_numpy_dtype), dtype)))
    save("dtypes", parts)


def write_slices():
    wide, name = random.normal(size=(3, 20000)), "wide"
    words = np.array([b"a", b"bc", b"", b"def"], object)
    save("words", [("words", "4 0,1", words[:1]), ("words", "4 1,3", words[1:])])
    save("first", [(name, "3 20000 -:0,64", wide[:, :64])])
    save("second", [(name, "3 20000 0,1:64,19936", wide[:1, 64:])])
    save("third", [(name, "3 20000 1,2:64,8128", wide[1:, 64:8192]), (name, "3 20000 1,2:8192,11808", wide[1:, 8192:])])
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=["first", "second", "third"], destination_prefix="slices")


def write_many():
    save("many", [(f"{number:05}/{'x' * 200}", "", np.int32(number)) for number in range(3000)])


def write_partitioned():
    v1 = tf.compat.v1
    os.mkdir('partitioned "é"')
    with tf.Graph().as_default():
        v1.get_variable("embedding", (200, 3), partitioner=v1.fixed_size_partitioner(3))
        v1.get_variable("columns", (2, 7), partitioner=v1.fixed_size_partitioner(4, axis=1))
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            v1.train.Saver(sharded=True).save(session, os.path.abspath('partitioned "é"/model'), global_step=12)


def write_objects():
    module = tf.Module()
    module.kernel = tf.Variable(random.normal(size=(40, 30)))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=module), "managed", max_to_keep=3)
    for _ in range(2):
        module.kernel.assign_add(tf.ones_like(module.kernel))
        manager.save()
    tf.saved_model.save(module, "saved_model")
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=2000)
    tf.train.Checkpoint(model=module).write(
        "limited", tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    )
    iterator = iter(tf.data.Dataset.range(5))
    tf.train.Checkpoint(model=module, iterator=iterator).write("variant")


def seen_in(path):
    reader = tf.train.load_checkpoint(path)
    shapes, seen = reader.get_variable_to_shape_map(), {}
    for name, dtype in reader.get_variable_to_dtype_map().items():
        seen[name] = {"dtype": dtype.name, "shape": shapes[name]}
        if dtype == tf.string:
            seen[name]["strings"] = [item.hex() for item in np.array(reader.get_tensor(name), object).flat]
        elif dtype != tf.variant:
            seen[name]["bytes"] = np.asarray(reader.get_tensor(name)).tobytes().hex()
    return seen


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for write in (write_dtypes, write_slices, write_many, write_partitioned, write_objects):
        write()
    paths = ["dtypes", "slices", "many", 'partitioned "é"', "managed", "limited", "variant"]
    everything = {path: seen_in(path) for path in paths} | {"saved_model": seen_in("saved_model/variables/variables")}
    with open("seen.json", "w") as file:
        json.dump(everything, file)
