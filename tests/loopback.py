"""Run as a module, this is torchrun with its stores bound to the loopback interface."""

import runpy
import socket

import torch.distributed as dist


class TCPStore(dist.TCPStore):
    """A store that listens on loopback alone, where torch's listens on every interface."""

    def __init__(self, host_name, port, world_size=None, is_master=False, *more, **options):
        if is_master:
            try:
                listener = socket.create_server(("127.0.0.1", port))
            except OSError as error:  # which is how a second agent learns that it is not the host
                raise RuntimeError(error) from error
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
        super().__init__(host_name, port, world_size, is_master, *more, **options)


if __name__ == "__main__":
    dist.TCPStore = TCPStore
    runpy.run_module("torch.distributed.run", run_name="__main__")
