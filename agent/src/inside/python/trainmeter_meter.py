"""Follows a process through its optimizer steps, and appends lines about each to $TRAINMETER_EVENTS."""

from __future__ import annotations

import _thread
import collections
import json
import os
import signal
import sys
import time
import traceback
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from trainmeter_batches import Batches, first_tensor
from trainmeter_clocks import CHECKPOINT, COMPUTE, DATA, GC, OPTIMIZER, PHASES, WAIT, CudaClock, HostClock, NoClock

# Whole numbers are written several times as fast as fractions.
TIMES = "".join(f',"{name}":%de-6' for name in PHASES)
# Tensor parallelism has hundreds. The first few take up the difference between ranks.
MOST_TIMED_COLLECTIVES = 16
MOST_UNREAD_STEPS = 64
QUIET_S = 2.0


def is_from_a_signal_handler(error: Exception) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


class Meter:
    def __init__(self, torch: Any) -> None:
        self.torch, self.path = torch, os.environ.get("TRAINMETER_EVENTS", os.devnull)
        self.events, self.events_inode, self.token_types = -1, (0, 0), (torch.int64, torch.int32)
        self.is_on, self.thread, self.pid = True, _thread.get_ident(), os.getpid()
        self.clock, self.device, self.phase = HostClock(), None, COMPUTE
        self.steps, self.rank, self.described = 0, 0, ""
        self.unread: collections.deque[tuple[str, HostClock, Any, list[float]]] = collections.deque()
        self.gc_began_s, self.gc_s = 0.0, [0.0] * len(PHASES)

        self.batches, self.has_saved, self.collectives = Batches(), False, 0
        self.on_prefetch: Callable[[], None] | None = None

        self.backwards, self.ever_backward, self.is_in_backward, self.has_loss = 0, False, False, False
        self.is_in_optimizer = False
        self.queue_callback = torch.autograd.Variable._execution_engine.queue_callback
        # The optimizer whose step ends ours, and those that have stepped since it did.
        self.leader: Callable[[], Any] = lambda: None
        self.followers: dict[int, int] = {}
        self.is_data_parallel = self.waits_in_backward = self.is_watching = False

    def write(self, line: str) -> None:
        # The job may have closed our descriptor, and its number may now be that of a file of the job's.
        try:
            is_ours = os.fstat(self.events)[1:3] == self.events_inode
        except OSError:
            is_ours = False
        if not is_ours:
            self.events = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            self.events_inode = os.fstat(self.events)[1:3]
        os.write(self.events, line.encode())

    def tell(self, kind: str, **fields: object) -> None:
        self.write(json.dumps({"inside": kind, "rank": self.rank, "pid": self.pid, **fields}) + "\n")

    def safely(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments) if self.is_on else None
        except Exception as error:
            self.turn_off(error)
            return None

    def turn_off(self, error: Exception) -> None:
        # A handler's exception, such as a time limit's, is the job's own.
        if is_from_a_signal_handler(error):
            raise error
        self.is_on = False
        try:
            self.tell("off", reason=repr(error)[:200])
        except OSError:
            pass

    def enter(self, phase: int) -> int | None:
        """Returns the phase to go back to. Other threads' time is not the step's."""
        if _thread.get_ident() != self.thread:
            return None
        self.clock.end(self.phase)
        outer, self.phase = self.phase, phase
        return outer

    def leave(self, outer: int | None, *_: Any) -> None:
        if outer is not None:
            self.clock.end(self.phase)
            self.phase = outer

    def on_gc(self, stage: str, _: object) -> None:
        if stage == "start":
            self.gc_began_s = time.perf_counter()
        elif self.gc_began_s:
            self.gc_s[self.phase] += time.perf_counter() - self.gc_began_s

    def enter_wait(self, *_: Any) -> int | None:
        self.collectives += self.phase != WAIT
        is_too_many = self.collectives > MOST_TIMED_COLLECTIVES and isinstance(self.clock, CudaClock)
        return None if self.phase == WAIT or is_too_many else self.enter(WAIT)

    def enter_save(self, *_: Any) -> int | None:
        outer = self.enter(CHECKPOINT) if self.phase != DATA else None
        self.has_saved |= outer is not None
        return outer

    def leave_fetch(self, outer: int | None, arguments: Any, batch: Any) -> None:
        self.leave(outer)
        # A loader inside a dataset gives the outer one's samples.
        if outer == DATA:
            return
        if outer is None and self.steps and self.on_prefetch:
            notify, self.on_prefetch = self.on_prefetch, None
            notify()
        loader = self.batches.loader(arguments[0])
        loader.is_for_evaluation = not self.torch.is_grad_enabled()
        if batch is not None:
            tensor, may_be_tokens = first_tensor(batch, self.torch.Tensor)
            shape = () if tensor is None or tensor.is_nested else tensor.shape
            is_of_tokens = may_be_tokens and len(shape) == 2 and tensor.dtype in self.token_types
            loader.add(shape, getattr(arguments[0]._index_sampler, "batch_size", None), is_of_tokens)

    def adopts_thread(self) -> bool:
        """The thread that trains is the one that takes the first step."""
        if not self.steps:
            self.thread = _thread.get_ident()
        return not self.steps

    def use(self, device: Any) -> None:
        if device != self.device and (self.device is None or device.type != "cpu"):
            is_cuda = device.type == "cuda"
            if not (is_cuda and self.torch.cuda.is_current_stream_capturing()):
                other = HostClock if device.type == "cpu" else NoClock
                self.device, self.clock = device, CudaClock(self.torch.cuda, device) if is_cuda else other()

    def enter_backward(self, arguments: Any, keywords: Any) -> Any:
        if self.is_in_backward or (self.thread != _thread.get_ident() and not self.adopts_thread()):
            return None
        outputs = arguments[0] if arguments else keywords.get("tensors")
        loss, _ = first_tensor(outputs, self.torch.Tensor)
        self.is_in_backward, handle = True, None
        self.batches.feed()
        # Each call into PyTorch costs a microsecond or two, so these are made only before a description.
        if loss is not None and not self.steps & (self.steps + 1):
            self.use(loss.device)
            self.has_loss |= loss.dim() == 0
        if loss is not None and self.waits_in_backward:
            node, compiled = loss.grad_fn, sys.modules.get("torch._dynamo.compiled_autograd")
            if node is not None and not (compiled and compiled.compiled_autograd_enabled):
                handle = node.register_prehook(self.on_first_gradient)
                # Unless the graph is kept, the hook goes with it.
                if not (any(arguments[2:4]) or keywords.get("retain_graph") or keywords.get("create_graph")):
                    handle = None
        return self.phase, handle

    def on_first_gradient(self, _: object) -> None:
        # DDP waits for the other ranks in a callback of its own, which is queued after this one.
        try:
            self.queue_callback(self.on_last_gradient)
        except Exception as error:
            self.turn_off(error)

    def on_last_gradient(self) -> None:
        try:
            self.clock.end(self.phase)
        except Exception as error:
            self.turn_off(error)
        self.phase = WAIT

    def leave_backward(self, entered: Any, *_: Any) -> None:
        if entered is not None:
            outer, handle = entered
            if handle is not None:
                handle.remove()
            # Lightning runs forward and backward inside the optimizer's step, as its closure.
            after = OPTIMIZER if self.is_in_optimizer else outer
            if after != self.phase:
                self.leave(after)
            self.backwards, self.ever_backward, self.is_in_backward = self.backwards + 1, True, False

    def enter_optimizer(self, optimizer: Any, has_closure: bool) -> Any:
        is_nested = self.is_in_optimizer or self.is_in_backward
        if is_nested or (self.thread != _thread.get_ident() and not self.adopts_thread()):
            return None
        self.is_in_optimizer = True
        return self.enter(COMPUTE if has_closure and not self.backwards else OPTIMIZER), optimizer

    def leave_optimizer(self, entered: Any, *_: Any) -> None:
        if entered is not None:
            outer, optimizer = entered
            self.is_in_optimizer = False
            self.leave(outer)
            # DeepSpeed calls one optimizer for each group of parameters, with no backward pass between.
            is_new = self.backwards or not self.ever_backward
            if is_new and not self.clock.is_capturing() and self.leads(optimizer):
                self.end_step(optimizer)

    def leads(self, optimizer: Any) -> bool:
        """Of several optimizers, the one that steps most often counts the steps."""
        if self.leader() is not optimizer:
            since = self.followers.setdefault(id(optimizer), self.backwards)
            if self.leader() is not None and since == self.backwards:
                return False
            self.leader = weakref.ref(optimizer)
        self.followers.clear()
        return True

    def end_step(self, optimizer: Any) -> None:
        self.steps += 1
        if not self.ever_backward:
            self.batches.feed()
        counts, has_evaluated = self.batches.end_step(self.steps, self.backwards)
        if not self.steps & (self.steps - 1):
            self.describe(optimizer)
        fields = f'"rank":{self.rank},"pid":{self.pid},"step":{self.steps}{counts}'
        pause = ',"after_pause":true' if has_evaluated or self.has_saved else ""
        lap = self.clock.lap()
        # The first step has no known start, and an evaluation would pass for compute.
        self.unread.append((fields, self.clock, lap if self.steps > 1 and not has_evaluated else None, self.gc_s))
        self.backwards, self.collectives, self.has_saved, self.gc_s = 0, 0, False, [0.0] * len(PHASES)
        self.write(f'{{"inside":"step",{fields},"time":{time.time_ns()}e-9{pause}}}\n' + self.times(MOST_UNREAD_STEPS))

    def times(self, most_unread: int) -> str:
        """The lines of the steps that the clock has finished with."""
        lines = ""
        while self.unread:
            fields, clock, lap, gc_s = self.unread[0]
            is_ready = lap is not None and clock.is_ready(lap)
            if lap is not None and not is_ready and len(self.unread) <= most_unread:
                break
            self.unread.popleft()
            seconds = clock.read(lap) if is_ready else None
            if seconds is not None:
                for phase in range(GC if any(gc_s) or isinstance(clock, CudaClock) else 0):
                    delay_s = clock.delay_s(phase, seconds[phase], gc_s[phase])
                    seconds[phase] -= delay_s
                    seconds[GC] += delay_s
                a, b, c, d, e, f = seconds
                fields += TIMES % (1e6 * a, 1e6 * b, 1e6 * c, 1e6 * d, 1e6 * e, 1e6 * f)
            lines += f'{{"inside":"times",{fields}}}\n'
        return lines

    def describe(self, optimizer: Any) -> None:
        """Says which rank this is, and how the job is laid out, whenever that has changed."""
        groups = getattr(optimizer, "param_groups", [])
        parameters = [parameter for group in groups for parameter in group["params"]]
        if parameters and self.device is None:
            self.use(parameters[0].device)
        distributed, subgroups = self.torch.distributed, False
        if distributed.is_available() and distributed.is_initialized():
            self.rank, ranks = distributed.get_rank(), distributed.get_world_size()
            members = distributed.distributed_c10d._world.pg_group_ranks.values()
            subgroups = any(len(group) < ranks for group in members)
            self.watch_collectives()
        else:
            pairs = [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")]
            pairs += [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
            given = ([os.environ.get(name, "") for name in pair] for pair in pairs)
            self.rank, ranks = next((map(int, pair) for pair in given if all(map(str.isdigit, pair))), (0, 1))
        sharded = self.batches.feeding and self.batches.feeding.replicas
        is_plain = ranks == 1 or (self.is_data_parallel and not subgroups)
        replicas = sharded if sharded and ranks > 1 else ranks if is_plain else None
        # Ranks that train parameters of the same shapes do like work.
        shapes = str([tuple(parameter.shape) for parameter in parameters] + [self.has_loss])
        group = "" if replicas == ranks else f"shapes-{zlib.crc32(shapes.encode()):08x}"
        gpu = None
        if isinstance(self.clock, CudaClock):
            gpu = getattr(self.torch.cuda.get_device_properties(self.device), "uuid", None)
        layout = {"ranks": ranks, "replicas": replicas, "group": group, "gpu": gpu and f"GPU-{gpu}"}
        if str((self.rank, layout)) != self.described:
            self.described = str((self.rank, layout))
            self.tell("layout", **layout)

    def watch_collectives(self) -> None:
        if not self.is_watching:
            self.is_watching = True
            _thread.start_new_thread(self.report_collectives, ())

    def report_collectives(self) -> None:
        """While no step comes, says how many collectives this rank has begun, by PyTorch's Flight Recorder."""
        steps, told = -1, None
        try:
            while self.is_on:
                if steps == self.steps:
                    c10d, begun = self.torch._C._distributed_c10d, {}
                    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
                        if hasattr(c10d, name):
                            trace = json.loads(getattr(c10d, name)(includeCollectives=False))
                            begun.update(trace.get("pg_status", {}))
                    # Group 0 has all the ranks.
                    count = int(begun["0"]["last_enqueued_collective"]) if "0" in begun else None
                    if count != told:
                        told = count
                        self.tell("collectives", begun=count)
                steps = self.steps
                time.sleep(QUIET_S)
        except Exception:
            # The counts are an extra, and the steps go on without them.
            pass

    def on_exit(self) -> None:
        if self.unread:
            self.safely(lambda: self.write(self.times(0)))
        self.is_on = False

    def on_fork(self) -> None:
        # A data loader's worker must not touch its parent's CUDA events. A rank is forked before it trains.
        self.is_on = self.is_on and not self.ever_backward and not self.steps
        self.pid = os.getpid()
