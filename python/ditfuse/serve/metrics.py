"""What /metrics shows. No label takes a client's text, so the number of series is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
_STATUSES = (200, 202, 206, 400, 401, 403, 404, 405, 408, 409, 413, 415, 416, 429, 499, 500, 503)


class Metrics:
    def __init__(self) -> None:
        self.registry = ours = CollectorRegistry()
        ProcessCollector(registry=ours)
        self.responses = Counter("ditfuse_http_responses", "Replies sent", ["status"], registry=ours)
        self.jobs = Counter("ditfuse_jobs", "Jobs that have ended", ["kind", "outcome"], registry=ours)
        self.steps = Counter("ditfuse_steps", "Denoising steps done", registry=ours)
        self.waiting = Gauge("ditfuse_jobs_waiting", "Jobs in the queue", registry=ours)
        self.running = Gauge("ditfuse_jobs_running", "1 while a job runs", registry=ours)
        self.stored_jobs = Gauge("ditfuse_stored_jobs", "Jobs on disk", registry=ours)
        self.stored_bytes = Gauge("ditfuse_stored_bytes", "Their size", registry=ours)
        self.wait_seconds = Histogram("ditfuse_wait_seconds", "Time in the queue", buckets=_SECONDS, registry=ours)
        self.run_seconds = Histogram("ditfuse_run_seconds", "Time running", ["kind"], buckets=_SECONDS, registry=ours)
        # A series that begins with its first event hides that event from a rate.
        for status in _STATUSES:
            self.responses.labels(status)
        for kind in ("video", "image", "lora"):
            self.run_seconds.labels(kind)
            for outcome in ("completed", "failed", "cancelled"):
                self.jobs.labels(kind, outcome)
