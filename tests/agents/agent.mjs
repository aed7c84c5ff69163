// A tool loop in Node, with nothing but fetch.
const { OPENAI_BASE_URL, OPENAI_API_KEY } = process.env;
const number = { type: "number" };
const tools = [{ type: "function", function: { name: "add", parameters: { properties: { a: number, b: number } } } }];
const messages = [{ role: "user", content: "What is 1 + 2?" }];

for (;;) {
  const response = await fetch(`${OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { authorization: `Bearer ${OPENAI_API_KEY}` },
    body: JSON.stringify({ model: "policy", messages, tools }),
  });
  if (!response.ok) throw new Error(await response.text());
  const { content, tool_calls } = (await response.json()).choices[0].message;
  if (!tool_calls) {
    console.log(JSON.stringify({ reward: Number(/3|Three/.test(content)) }));
    break;
  }
  messages.push({ role: "assistant", content: content?.trim(), tool_calls });
  for (const call of tool_calls) {
    const { a, b } = JSON.parse(call.function.arguments);
    call.function.arguments = JSON.stringify({ b, a });
    messages.push({ role: "tool", tool_call_id: call.id, content: String(a + b) });
  }
}
