"""Run library calls for all sessions, with a result cache, a scheduler and progress bars."""

from pages.jobs.progress import poll_background_job, render_incrementally, run_job, run_preview_job

__all__ = ["poll_background_job", "render_incrementally", "run_job", "run_preview_job"]
