def score(task, completion):
    return {"low": float((completion.token_ids < 192).mean())}
