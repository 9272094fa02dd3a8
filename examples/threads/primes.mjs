import console from "node:console";
import { once } from "node:events";
import { URL } from "node:url";
import { Worker, isMainThread, parentPort, workerData } from "node:worker_threads";

const THREADS = 8;
const SHARE = 12_500;

function isPrime(number) {
  for (let divisor = 2; divisor * divisor <= number; divisor++) {
    if (number % divisor === 0) return false;
  }
  return number > 1;
}

if (isMainThread) {
  const start = (_, thread) => new Worker(new URL(import.meta.url), { workerData: thread });
  const workers = Array.from({ length: THREADS }, start);
  const counts = await Promise.all(workers.map((worker) => once(worker, "message")));
  const total = counts.reduce((sum, [count]) => sum + count, 0);
  console.log(`${total} primes below ${THREADS * SHARE}`);
} else {
  const numbers = Array.from({ length: SHARE }, (_, index) => workerData * SHARE + index);
  parentPort.postMessage(numbers.filter(isPrime).length);
}
