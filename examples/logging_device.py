"""A custom device that reports each op and passes it to another device: python examples/logging_device.py"""

import eagermesh as em


class LoggingDevice(em.CustomDevice):
    def __init__(self, name, underlying, log=print):
        super().__init__(name)
        self.underlying, self.log = underlying, log

    def copy_in(self, x):
        self.log(f"copy in from {x.device}")
        return self.wrap([x.to_device(self.underlying)])

    def copy_out(self, x):
        self.log("copy out")
        return self.unwrap(x)[0]

    def execute(self, op, inputs, attrs):
        self.log(f"{op} {attrs}" if attrs else op)
        inputs = [self.unwrap(x)[0] if isinstance(x, em.Tensor) else x for x in inputs]
        return [self.wrap([output]) for output in self.run_on(self.underlying, op, inputs, attrs)]

    def delete(self):
        self.log("deleted")


if __name__ == "__main__":
    with em.LocalCluster(1) as cluster, em.connect(cluster):
        LoggingDevice("/job:localhost/replica:0/task:0/device:LOG:0", underlying="/job:worker/task:0")
        x = em.asarray([[1.0, 2.0], [3.0, 4.0]], device="LOG:0")
        print(em.sum(x @ x + 1, axis=0).numpy())
