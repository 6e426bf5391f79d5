"""Results and error lines. A run that ends by itself puts its own handle in both."""

from tests.simulation.features.feature import Feature


class Results(Feature):
    def shape(self, options):
        options["command"][2] = self._chance.choice("01")
        options["command"] += ["reports"] if self._chance.random() < 0.8 else []

    def check_attempt(self, job, attempt, runs):
        if "error" in attempt.parts[0]:  # dibs then takes nothing from a report
            return
        for part, run in zip(attempt.parts, runs, strict=True):
            stored, written = part.get("result"), run and run.written_result
            self._seen["result"] += bool(stored)
            if stored != written and (stored or part["handle"] not in self._judge.excused):
                self._fail(f"the result of {job.id}.{attempt.number} is {stored}, not {written}")
        if attempt.outcome == "failed":
            failed = [run for run in runs if run and run.result.get("exit_code")]
            self._seen["error line"] += bool(line := attempt.parts[0].get("error_line"))
            said = [run.error_line for run in failed if run.cause == "itself"]
            if line not in said if all(said) else line and "Error" in line and line not in said:
                self._fail(f"the error line of {job.id}.{attempt.number} is {line}, not of {said}")
